<?php

declare(strict_types=1);

// Each request runs one step of the demo.

const QUERY = 'select i.name, sum(p.quantity) from purchase p join item i on i.id = p.item_id'
    . ' where p.customer_id = ? group by i.name order by i.name';

$dsn = getenv('RPOOL_DSN');

switch ($_GET['step']) {
    case 'get_backend_pid':
        $db = new PDO($dsn);
        $result = $db->query('select pg_backend_pid()')->fetchColumn();
        break;

    case 'abandon_transaction':
        $db = new PDO($dsn);
        $db->exec("set statement_timeout = '1h'");
        $db->beginTransaction();
        $db->exec("insert into note values ('abandoned')");
        exit('null');

    case 'inspect_session':
        $db = new PDO($dsn);
        $result = $db->query(
            "select pg_backend_pid(), count(*), current_setting('statement_timeout') from note"
        )->fetch(PDO::FETCH_NUM);
        break;

    case 'park':
        $pool = new Rpool\Pool($dsn);
        $db = $pool->borrow();
        $db->beginTransaction();
        $db->exec("insert into note values ('first half')");
        $result = $pool->park($db);
        break;

    case 'resume':
        $db = (new Rpool\Pool($dsn))->resume($_GET['token']);
        $db->exec("insert into note values ('second half')");
        $result = $db->commit();
        break;

    case 'time_page':
        $start = hrtime(true);
        $db = match ($_GET['driver']) {
            'rpool' => new PDO($dsn),
            'plain PDO' => new PDO(getenv('PGSQL_DSN')),
            'persistent PDO' => new PDO(getenv('PGSQL_DSN'), options: [PDO::ATTR_PERSISTENT => true]),
        };
        for ($customer = 1; $customer <= 5; $customer++) {
            $statement = $db->prepare(QUERY);
            $statement->execute([$customer]);
            $statement->fetchAll();
        }
        $db = $statement = null;
        $result = (hrtime(true) - $start) / 1e9;
        break;

    case 'wait_between_queries':
        $db = new PDO($dsn);
        $db->exec('set app.request = ' . (int) $_GET['number']);
        usleep(100_000);
        $result = (int) $db->query('show app.request')->fetchColumn();
        break;

    case 'run_slow_query':
        $db = new PDO($dsn);
        $result = [getmypid(), $db->query('select pg_backend_pid(), pg_sleep(0.005)')->fetchColumn()];
        break;
}

echo json_encode($result);
