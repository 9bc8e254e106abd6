"""The pg_* functions on pooled connections: reuse, isolation, `pooling=off` and memory."""

from pathlib import Path

import pytest

from support.wait import wait_until

from .conftest import PRELUDE
from .memory_checks import assert_memory_is_stable, run_under_valgrind
from .test_requests import TERMINATIONS, find_crash_lines

LIFETIMES = Path(__file__).parent / "pgsql_lifetimes.php"
EXPECTED_OUTPUT = ["2", 20, False]
OPTIONS = {"ini": {"rpool.replace_pgsql": 1}, "extensions": ["pgsql"]}


@pytest.fixture
def environment(environment, database):
    return environment | {"CONNINFO": database.dsn()}


@pytest.mark.parametrize("function", ["pg_connect", "pg_pconnect"])
def test_close_releases_to_the_pool_that_pdo_uses(run_php, function):
    script = f"""
        $conninfo = getenv('CONNINFO') . ' max_size=1';
        for ($n = 0; $n < 5; $n++) {{
            $db = {function}($conninfo);
            pg_prepare($db, 'name', 'select $1::int');
            pg_execute($db, 'name', [$n]);
            $pids[pg_get_pid($db)] = true;
            pg_close($db);
        }}
        $stats = waitForRelease(openPool(['max_size' => 1]));
        printJson(count($pids), $stats['cache_hits'] > 0);
    """
    assert run_php(script, **OPTIONS) == [1, True]


def test_stock_and_pooled_connections_work_in_one_script(run_php):
    script = """
        $pooled = pg_connect(getenv('CONNINFO'));
        $stock = pg_connect(getenv('CONNINFO') . ' pooling=off max_size=3');
        $getPid = fn(...$db) => pg_fetch_row(@pg_query(...[...$db, 'select pg_backend_pid()']))[0];
        printJson(
            $getPid() === $getPid($stock),
            $getPid() === $getPid($pooled),
            pg_connect(getenv('CONNINFO')) === $pooled && $getPid() === $getPid($pooled),
            pg_trace('/dev/null', 'w', $stock),
            catchError(fn() => pg_trace('/dev/null', 'w', $pooled))[2],
        );
    """
    *flags, message = run_php(script, **OPTIONS)
    assert flags == [True, False, True, True]
    assert "pg_trace()" in message
    assert "pooling=off" in message


def test_connection_reset_changes_the_backend(run_php):
    script = """
        $db = pg_connect(getenv('CONNINFO') . ' max_size=1');
        $pid = pg_get_pid($db);
        printJson(pg_connection_reset($db), pg_get_pid($db) !== $pid);
    """
    assert run_php(script, **OPTIONS) == [True, True]


def test_unread_asynchronous_write_completes(run_php, database):
    script = """
        $db = pg_connect(getenv('CONNINFO'));
        printJson(pg_send_query($db, 'insert into item select 1 from pg_sleep(0.2)'));
    """
    assert run_php(script, **OPTIONS) is True
    assert database.fetch_scalar("select count(*) from item") == 1


def test_request_that_ends_in_a_transaction_leaves_no_state(start_fpm, database):
    modify_session = """
        $db = pg_pconnect(getenv('CONNINFO'));
        pg_prepare($db, 'name', 'select 1');
        pg_query($db, "set timezone = 'Asia/Tokyo'; select pg_advisory_lock(1)");
        pg_query($db, 'begin; insert into item values (1); lock table item');
    """
    inspect_session = """
        $db = pg_pconnect(getenv('CONNINFO'));
        $sql = "select current_setting('timezone'), count(*) from item";
        printJson(pg_transaction_status($db), @pg_execute($db, 'name', []),
            pg_fetch_row(pg_query($db, $sql)));
    """
    terminations = {name: code for name, code in TERMINATIONS.items() if "fetchAll" not in name}
    terminations |= {
        "unread result": "pg_send_query($db, 'select 1');",
        "COPY in": "pg_query($db, 'copy item from stdin'); pg_put_line($db, '2');",
        "COPY out": "pg_query($db, 'copy item to stdout');",
        "memory limit in pg_fetch_all": """
            ini_set('memory_limit', '8M');
            $sql = "select repeat('x', 300) from generate_series(1, 90000)";
            pg_fetch_all(pg_query($db, $sql));""",
    }
    fpm = start_fpm(**OPTIONS)
    locks = """select count(*) from pg_locks l join pg_database d on d.oid = l.database
        where datname = current_database()
        and (locktype = 'advisory' or relation = 'item'::regclass)"""
    for name, termination in terminations.items():
        is_fatal = any(word in name for word in ("exception", "fatal", "limit"))
        assert fpm.request(modify_session + termination).status == (500 if is_fatal else 200), name
        wait_until(lambda: database.fetch_scalar(locks) == 0)
        assert fpm.request_json(inspect_session) == [0, False, ["UTC", "0"]], name
    assert not find_crash_lines(fpm)


def test_valgrind_reports_no_errors(php, environment):
    options = OPTIONS | {"ini": PRELUDE | OPTIONS["ini"]}
    assert run_under_valgrind(php, LIFETIMES, environment, **options) == EXPECTED_OUTPUT


@pytest.mark.parametrize("request_count", [1500, pytest.param(100_000, marks=pytest.mark.long)])
def test_worker_memory_does_not_grow(start_fpm, request_count):
    page = """
        $db = $_GET['n'] % 2 ? pg_pconnect(getenv('CONNINFO')) : pg_connect(getenv('CONNINFO'));
        pg_query($db, 'begin');
        $sql = 'select n, md5(n::text) from generate_series(1, $1::int) n';
        printJson(count(pg_fetch_all(pg_query_params($db, $sql, [20]))));
    """
    fpm = start_fpm(**OPTIONS)
    assert_memory_is_stable(fpm, page, LIFETIMES, EXPECTED_OUTPUT, request_count)
