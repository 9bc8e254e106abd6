"""Rpool\\Pool, and the pool behind `new PDO`."""

import re

import pytest

from support import ROOT
from support.service import allocate_port


def test_released_connections_are_reused_per_configuration(run_php):
    first, again, open_, other = run_php("""
        $borrowFive = fn() => array_map(fn() => connect(';max_size=5'), range(1, 5));
        $first = array_map('getPid', $borrowFive());
        $again = array_map('getPid', $borrowFive());
        $open = connectObserver()->query('select pid from pg_stat_activity')
            ->fetchAll(PDO::FETCH_COLUMN);
        printJson($first, $again, $open, getPid(connect(';max_size=5;application_name=other')));
    """)
    assert len(set(first)) == 5
    assert set(first) == set(again) <= set(open_)
    assert other not in open_


def test_pool_object_and_new_pdo_share_pool_for_equivalent_options(run_php, database):
    script = """
        [, $dsn, $user, $password] = $argv;
        $pool = new Rpool\\Pool($dsn, $user, $password, ['max_size' => 1, 'idle_timeout' => 30.0]);
        printJson(getPid($pool->borrow()), getPid(connect('; idle_timeout=30 max_size=1')));
    """
    dsn = database.pdo_dsn(user=None, password=None)
    from_pool, from_pdo = run_php(script, dsn, database.user, database.password)
    assert from_pool == from_pdo


@pytest.mark.session_mode
def test_exhausted_pool_times_out_with_counts(run_php):
    (error_class, code, message), waited, is_pdo_exception = run_php("""
        $pool = openPool(['max_size' => 5, 'borrow_timeout' => 0.3]);
        $held = array_map(fn() => $pool->borrow(60), range(1, 5));
        $held[0]->beginTransaction();
        $pool->park($held[0]);
        $start = hrtime(true);
        $error = catchError($pool->borrow(...));
        printJson($error, (hrtime(true) - $start) / 1e9, is_subclass_of($error[0],
            PDOException::class));
    """)
    assert (error_class, code, is_pdo_exception) == ("Rpool\\PoolTimeout", 7, True)
    assert waited >= 0.3
    assert "max_size=5: 4 borrowed, 1 parked" in message
    assert re.search(r"held longest: \S+\.php:2", message)


@pytest.mark.session_mode
def test_script_holding_all_slots_collects_cycles_then_fails_without_waiting(run_php):
    stats, (error_class, _, message) = run_php("""
        $options = ';max_size=1;borrow_timeout=3600';
        $garbage = new stdClass();
        [$garbage->self, $garbage->db] = [$garbage, connect($options)];
        $garbage = null;
        $db = connect($options);
        printJson((new Rpool\\Pool(getenv('DSN') . $options))->stats(),
            catchError(fn() => connect($options)));
    """)
    assert stats["reclaimed_leaks"] == 1
    assert error_class == "Rpool\\PoolTimeout"
    assert "holds all of them itself" in message


def test_released_pdo_is_closed_but_fetched_rows_remain(run_php):
    rows, errors, count = run_php("""
        $pool = openPool(['max_size' => 1]);
        $db = $pool->borrow();
        $db->beginTransaction();
        $db->exec('insert into item values (1)');
        $rows = $db->query('select generate_series(1, 3)');
        $insert = $db->prepare('insert into item values (2)');
        $cursor = $db->prepare('select 1', [PDO::ATTR_CURSOR => PDO::CURSOR_SCROLL]);
        $cursor->execute();
        $pool->release($db);
        $pool->release($db);
        $next = $pool->borrow();
        $uses = [$insert->execute(...), $cursor->fetch(...), $db->beginTransaction(...), fn() =>
            $db->quote('')];
        $errors = array_map(fn($use) => catchError($use)[1], $uses);
        printJson($rows->fetchAll(PDO::FETCH_COLUMN), $errors, fetchScalar($next,
            'select count(*) from item'));
    """)
    assert (rows, errors, count) == ([1, 2, 3], ["08003"] * 4, 0)


def test_transaction_commits_or_rolls_back_and_always_releases(run_php, database):
    result, thrown, silent_error, stats = run_php("""
        $pool = openPool(['max_size' => 1, PDO::ATTR_ERRMODE => PDO::ERRMODE_SILENT]);
        printJson(
            $pool->transaction(fn(PDO $db) => $db->exec('insert into item values (1)')),
            catchError(fn() => $pool->transaction(function (PDO $db) {
                $db->exec('insert into item values (2)');
                throw new LogicException('mine');
            })),
            catchError(fn() => $pool->transaction(fn($db) =>
                $db->exec('insert into item values (3), (1)'))),
            waitForRelease($pool),
        );
    """)
    assert (result, thrown) == (1, ["LogicException", 0, "mine"])
    assert silent_error[:2] == ["PDOException", "25P02"]
    assert (stats["opened"], stats["abandoned_transactions"]) == (1, 0)
    assert database.run_sql("select id from item") == [(1,)]


def test_invalid_pool_calls_throw_descriptive_errors(run_php):
    errors = run_php("""
        $pool = openPool();
        $db = $pool->borrow();
        printJson(array_map(fn($use) => catchError($use)[0] . ': ' . catchError($use)[2], [
            fn() => $pool->park($db),
            fn() => $pool->resume('guess'),
            fn() => $pool->release(connectObserver()),
            fn() => $pool->park(connect(';max_size=3')),
            fn() => $pool->release('text'),
            fn() => $pool->borrow(-1),
            fn() => $pool->transaction('missing'),
            fn() => openPool(['max_size' => [1]]),
            fn() => clone $pool,
            fn() => serialize($pool),
            fn() => (new class extends Rpool\\Pool { function __construct() {} })->borrow(),
        ]) + ['usable' => fetchScalar($db, 'select 1')]);
    """)
    assert errors.pop("usable") == 1
    expected = [
        "PDOException: .*no open transaction",
        "PDOException: .*token",
        "ValueError: .*connection of this pool",
        "ValueError: .*connection of this pool",
        "TypeError: .*must be of type PDO, string given",
        "ValueError: .*greater than or equal to 0",
        "TypeError: .*valid callback",
        "PDOException: .*max_size",
        "Error: .*uncloneable",
        "Exception: Serialization",
        "Error: .*uninitialized",
    ]
    for error, pattern in zip(errors.values(), expected, strict=True):
        assert re.match(pattern, error)


def test_release_all_resets_and_handles_borrow_again_on_next_use(run_php):
    released, stats, seen = run_php("""
        [$db, $other] = [connect(), connect('', [PDO::ATTR_PERSISTENT => true])];
        $db->setAttribute(PDO::ATTR_DEFAULT_FETCH_MODE, PDO::FETCH_NUM);
        $statement = $db->prepare("select current_setting('timezone'), count(*) from item");
        $db->exec("set timezone = 'Asia/Tokyo'");
        $db->beginTransaction();
        $db->exec('insert into item values (1)');
        $released = [Rpool\\release_all(), Rpool\\release_all()];
        $stats = waitForRelease(openPool());
        $statement->execute();
        printJson($released, $stats, [$statement->fetch(), $db->inTransaction(), fetchScalar($other,
            'select 1')]);
    """)
    assert released == [2, 0]
    assert (stats["idle"], stats["abandoned_transactions"]) == (2, 1)
    assert seen == [["UTC", 0], False, 1]


@pytest.mark.session_mode
def test_borrow_after_release_all_can_time_out(run_php):
    error_class, _, _ = run_php("""
        $detached = connect(';max_size=1');
        Rpool\\release_all();
        $holder = connect(';max_size=1');
        printJson(catchError(fn() => $detached->query('select 1')));
    """)
    assert error_class == "Rpool\\PoolTimeout"


@pytest.mark.session_mode
def test_stats_and_metrics_count_events_exactly(run_php):
    during, after, metrics = run_php("""
        $pool = openPool(['max_size' => 2]);
        [$a, $b] = [$pool->borrow(), $pool->borrow()];
        catchError($pool->borrow(...));
        foreach (range(1, 3) as $run) {
            $a->query('select 1');
        }
        $b->beginTransaction();
        $b->exec('insert into item values (1)');
        $token = $pool->park($b);
        $during = $pool->stats();
        $pool->release($a);
        $pool->release($pool->resume($token));
        waitForRelease($pool);
        $pool->clear();
        printJson($during, waitForRelease($pool), Rpool\\metrics());
    """)
    gauges = {"size": 2, "idle": 0, "borrowed": 1, "parked": 1, "waiting": 0}
    assert {name: during[name] for name in gauges} == gauges
    counters = {
        "size": 0,
        "opened": 2,
        "borrows": 2,
        "timeouts": 1,
        "resets": 2,
        "abandoned_transactions": 1,
        "reclaimed_leaks": 0,
        "cache_misses": 2,
        "cache_hits": 1,
        "cache_retries": 0,
        "retired": 2,
        "retired_cleared": 2,
    }
    assert {name: after[name] for name in counters} == counters
    assert 0 < after["use_time_p50"] <= after["use_time_max"]
    assert re.search(r"^db_client_connection_timeouts_total\{.*\} 1$", metrics, re.MULTILINE)


def test_leak_warning_names_application_call_site(run_php, tmp_path):
    (tmp_path / "vendor").mkdir()
    library = "<?php return fn() => new PDO(getenv('DSN') . ';leak_warning=0.05');"
    (tmp_path / "vendor/library.php").write_text(library)
    script = tmp_path / "app\x1b[31m.php"
    script.write_text("""<?php
        $connect = require __DIR__ . '/vendor/library.php';
        $db = $connect();
        waitUntil(fn() => $db->exec('select 1') || file_exists(ini_get('error_log')));
        printJson(file_get_contents(ini_get('error_log')));
    """)
    [line] = run_php(script, ini={"error_log": tmp_path / "log"}).splitlines()
    assert re.search("rpool: .*possible leak", line)
    assert "app\\u{1b}[31m.php:3" in line


def test_dsn_overrides_php_ini_defaults(run_php):
    script = """
        $zone = fn(string $more) => fetchScalar(connect($more), 'show timezone');
        $zones = [$zone(''), $zone(";init_sql='set timezone = \\"Europe/Oslo\\"'")];
        ini_set('rpool.max_size', 'several');
        printJson($zones, catchError(connect(...))[2], array_keys(ini_get_all('rpool')));
    """
    zones, error, names = run_php(script, ini={"rpool.init_sql": "'set timezone = \"Asia/Tokyo\"'"})
    assert zones == ["Asia/Tokyo", "Europe/Oslo"]
    assert "max_size" in error
    options = "min_size max_size borrow_timeout max_waiting statement_cache_size max_lifetime"
    options += " idle_timeout park_timeout leak_warning init_sql proxy keeper replace_pgsql"
    options += " pool_mode busy_poll"
    assert set(names) == {f"rpool.{name}" for name in options.split()}


SECRET = "hunter2-s3cret"
CONNECT_FAILURES = {
    "wrong password": ({}, "password authentication failed"),
    "unknown option": ({"max_sise": 5}, "max_sise"),
    "bad value": ({"max_size": "many"}, "max_size"),
    "missing server": ({"port": allocate_port()}, "Connection refused"),
}


@pytest.mark.parametrize("failure", CONNECT_FAILURES)
def test_connect_error_names_cause_and_omits_password(run_php, database, failure):
    options, expected_message = CONNECT_FAILURES[failure]
    script = """
        $attempts = [
            fn() => new PDO(getenv('FULL')),
            fn() => new PDO(getenv('BARE'), null, getenv('SECRET')),
            fn() => (new Rpool\\Pool(getenv('FULL')))->borrow(),
            fn() => (new Rpool\\Pool(getenv('BARE'), null, getenv('SECRET')))->borrow(),
            fn() => (new Rpool\\Pool(getenv('BARE'), options: ['password' => getenv('SECRET')]))
                ->borrow(),
        ];
        foreach ($attempts as $attempt) {
            try {
                $attempt();
            } catch (PDOException $error) {
                $outputs[] = [$error->getMessage(), print_r($error,
                    true) . $error . Rpool\\metrics()];
            }
        }
        printJson($outputs);
    """
    env = {
        "FULL": database.pdo_dsn(password=SECRET, **options),
        "BARE": database.pdo_dsn(password=None, **options),
        "SECRET": SECRET,
    }
    outputs = run_php(script, env=env, ini={"zend.exception_string_param_max_len": 9999})
    assert len(outputs) == 5
    for message, dump in outputs:
        assert message.startswith("SQLSTATE[08006] [7] ")
        assert expected_message in message
        assert SECRET not in dump


def test_malformed_dsn_error_omits_dsn_text(run_php):
    dsns = [f"rpool:password='{SECRET}", f"rpool:password=x {SECRET}"]
    for _, _, message in run_php(
        "printJson(array_map(fn($d) => catchError(fn() => new PDO($d)), array_slice($argv, 1)));",
        *dsns,
    ):
        assert message.startswith("SQLSTATE[08006] [7] ")
        assert SECRET not in message


def test_var_dump_and_phpinfo_omit_password(run_php, database):
    text = run_php("""
        ob_start();
        var_dump($pool = openPool(), $db = $pool->borrow(), $db->query('select 1'), $pool->stats());
        var_export($pool);
        (new ReflectionExtension('rpool'))->info();
        printJson(ob_get_clean() . Rpool\\metrics());
    """)
    assert "rpool.replace_pgsql => 0" in text
    assert database.password not in text


def test_stub_matches_extension(php):
    script = """
        if (!extension_loaded('rpool')) {
            require $argv[1];
        }
        $functions = array_map(fn($name) => new ReflectionFunction($name), preg_grep(
            '/^rpool/i', array_merge(...array_values(get_defined_functions()))));
        foreach ([...$functions, ...(new ReflectionClass(Rpool\\Pool::class))
            ->getMethods()] as $f) {
            $describe = fn($p) => [(string) $p,
                count($p->getAttributes(SensitiveParameter::class))];
            $found[$f->name] = [array_map($describe, $f->getParameters()),
                (string) $f->getReturnType()];
        }
        echo strtolower(json_encode($found + ['parent' =>
            get_parent_class(Rpool\\PoolTimeout::class)]));
    """
    stub = ROOT / "php-ext/rpool.stub.php"
    assert php.run_json(script, stub) == php.run_json(script, stub, rpool=False)
