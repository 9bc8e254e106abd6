"""`pool_mode=transaction`: an idle borrower lends its backend, and notices nothing."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

import rpool
from support import php
from support.clients import DRIVERS, QueryError, create_client
from support.concurrency import run_in_thread
from support.postgres import Cluster
from support.process import run_python_source
from support.queries import fetch_scalar, fetch_scalar_async
from support.wait import wait_for_stats, wait_until

SCHEMA = """
    create table item (id serial, name text);
    create function set_path() returns text language sql
        as $$ select set_config('search_path', 'public', false) $$
"""
# The reason, the statement that pins, and the one that ends the pin, if any can.
PINS = [
    ("transaction", "begin; select 1", "commit"),
    ("advisory_lock", "select pg_advisory_lock(1)::text", "select pg_advisory_unlock(1)"),
    ("listen", "listen channel", "unlisten channel"),
    ("cursor", "declare c cursor with hold for select 1", "close c"),
    ("temporary_object", "create temp table scratch ()", "drop table scratch"),
    ("prepared_statement", "prepare p as select 1", "deallocate p"),
    ("setting", "select set_path()", None),
    ("sequence", "insert into item (name) values ('a')", None),
    ("backend_pid", "select pg_backend_pid()", None),
    ("unanalyzed", "select setseed(0.5)::text", None),
]


@pytest.fixture(params=["local", "keeper", "keeper-tls"])
def options(request, database):
    database.run_sql(SCHEMA)
    options = {"max_size": 1, "borrow_timeout": 30}
    if request.param == "local":
        return options | {"pool_mode": "transaction"}
    sslmode = "require" if request.param == "keeper-tls" else "disable"
    return options | {"keeper": request.getfixturevalue("keeper").socket, "sslmode": sslmode}


@pytest.fixture
def pool(database, options, open_pool):
    return open_pool(database.dsn(**options))


@pytest.fixture(params=DRIVERS)
def clients(request, database, keeper):
    """Two clients of a keeper's pool that has one connection."""
    database.run_sql(SCHEMA)
    with ExitStack() as stack:
        yield [
            stack.enter_context(
                create_client(request.param, database, keeper=keeper.socket, borrow_timeout=1)
            )
            for _ in range(2)
        ]


def borrow_and_release(pool, timeout=None):
    pool.release(pool.borrow(timeout))


def test_each_borrower_keeps_its_own_settings(database, clients):
    database.run_sql("create role reader; create schema other")
    read = "select current_user::text, current_setting('search_path'), current_setting('a.b', true)"
    first, second = clients
    fresh = database.run_sql(read)
    with first.request():
        first.run_script("set search_path = other; set role reader")
        first.execute("select set_config('a.b', %s, false)", "tenant")
        first.begin()
        first.execute("set search_path = rolled_back")
        first.rollback()
        with second.request():
            for _ in range(3):
                assert second.execute(read).rows == fresh
                assert first.execute(read).rows == [("reader", "other", "tenant")]
    assert first.get_stats()["revocations"] >= 6
    database.run_sql("drop role reader")


@pytest.mark.parametrize(("reason", "pin", "unpin"), PINS, ids=[pin[0] for pin in PINS])
def test_state_pins_until_it_ends(clients, reason, pin, unpin):
    first, second = clients
    with first.request():
        first.run_script(pin)
        with pytest.raises(QueryError, match=f"could not be revoked: 1 pinned by {reason}"):
            second.borrow()
        assert {"pinned": 1, f"pinned_{reason}": 1}.items() <= first.get_stats().items()
        if unpin:
            first.run_script(unpin)
            assert second.run_request("select 1") == 1
    assert second.run_request("select 1") == 1


def test_one_of_two_locks_keeps_the_pin(pool):
    with pool.borrow(autocommit=True) as conn:
        conn.execute("select pg_advisory_lock(1), pg_advisory_lock(1)")
        conn.execute("select pg_advisory_unlock(1)")
        with pytest.raises(rpool.PoolTimeout, match="pinned by advisory_lock"):
            borrow_and_release(pool, 0.1)
        assert fetch_scalar(conn, "select pg_advisory_unlock(1)")
        borrow_and_release(pool)


def test_nothing_moves_without_a_waiter_or_in_session_mode(database, options, open_pool):
    with open_pool(database.dsn(**options)).borrow(autocommit=True) as conn:
        fetch_scalar(conn, "select 1")
        pool = open_pool(database.dsn(**options | {"pool_mode": "session"}))
        with pool.borrow(), pytest.raises(rpool.PoolTimeout):
            borrow_and_release(pool, 0.1)
        assert open_pool(database.dsn(**options)).stats()["revocations"] == 0


def test_lastval_after_a_move_fails_once_and_then_pins(pool):
    insert = "insert into item (name) values ('a') returning id"
    with pool.borrow(autocommit=True) as conn:
        conn.execute(insert)
        with pool.borrow(autocommit=True) as other:
            other.execute(insert)
        with pytest.raises(rpool.Error, match="moved to another backend after its INSERT"):
            conn.execute("select lastval()")
    with pool.borrow(autocommit=True) as conn:
        id = fetch_scalar(conn, insert)
        with pytest.raises(rpool.PoolTimeout, match="pinned by sequence"):
            borrow_and_release(pool, 0.1)
        assert fetch_scalar(conn, "select lastval()") == id


def test_reported_pid_is_the_backend_of_later_statements(pool):
    with pool.borrow(autocommit=True) as conn:
        borrow_and_release(pool)
        pool.clear()
        pid = conn.info.backend_pid
        with pytest.raises(rpool.PoolTimeout, match="pinned by backend_pid"):
            borrow_and_release(pool, 0.1)
        assert fetch_scalar(conn, "select pg_backend_pid()") == pid


def test_cancel_of_a_revoked_borrower_reaches_nobody(pool):
    with pool.borrow(autocommit=True) as idle, pool.borrow() as other:
        other.execute("select 1")
        idle.cancel()
        other.execute("select pg_sleep(0.2)")


def test_threads_outnumber_connections(pool):
    def serve_request(number):
        with pool.borrow(autocommit=True) as conn:
            conn.execute(f"set statement_timeout = {60_000 + number}")
            barrier.wait(60)
            return fetch_scalar(
                conn, "select setting::int from pg_settings where name = %s", [name]
            )

    barrier, name = threading.Barrier(20), "statement_timeout"
    with ThreadPoolExecutor(20) as threads:
        assert list(threads.map(serve_request, range(20))) == list(range(60_000, 60_020))


def test_tasks_outnumber_connections(database, options):
    async def serve_request(pool, barrier, number):
        async with pool.borrow(autocommit=True) as conn:
            await conn.execute(f"set app.number = {number}")
            barrier[number].set()
            await asyncio.gather(*(event.wait() for event in barrier))
            return await fetch_scalar_async(conn, "select current_setting('app.number')::int")

    async def serve_requests():
        barrier = [asyncio.Event() for _ in range(20)]
        async with rpool.AsyncPool(database.dsn(**options)) as pool:
            return await asyncio.gather(*(serve_request(pool, barrier, n) for n in range(20)))

    assert asyncio.run(serve_requests()) == list(range(20))


def test_greenlets_outnumber_connections(database, options):
    script = """
        from gevent import monkey; monkey.patch_all()
        import sys, threading, gevent, rpool

        def serve_request(number):
            with pool.borrow(autocommit=True) as conn:
                conn.execute(f"set app.number = {number}")
                barrier.wait(60)
                return conn.execute("select current_setting('app.number')::int").fetchone()[0]

        pool, barrier = rpool.Pool(sys.argv[1]), threading.Barrier(20)
        greenlets = [gevent.spawn(serve_request, number) for number in range(20)]
        assert [greenlet.get() for greenlet in greenlets] == list(range(20))
    """
    run_python_source(script, database.dsn(**options))


def test_deadlock_of_threads_fails_one(database, options, open_pool):
    def borrow_twice(_):
        with pool.borrow() as conn:
            conn.execute("select 1")
            barrier.wait(60)
            try:
                borrow_and_release(pool)
            except rpool.PoolTimeout as error:
                return str(error)
        return ""

    pool = open_pool(database.dsn(**options | {"max_size": 2, "borrow_timeout": 3600}))
    barrier = threading.Barrier(2)
    with ThreadPoolExecutor(2) as threads:
        served, refused = sorted(threads.map(borrow_twice, range(2)))
    assert (served, "deadlock: every connection is held" in refused) == ("", True)


def test_php_script_uses_more_handles_than_connections(database, options):
    script = """
        $handles = array_map(fn() => new PDO($argv[1]), range(0, 2));
        foreach ($handles as $index => $db) {
            $db->exec("set app.index = $index");
        }
        $show = fn($db) => $db->query('show app.index')->fetchColumn();
        echo json_encode(array_map($show, $handles));
    """
    assert php.run_json(script, database.pdo_dsn(**options)) == ["0", "1", "2"]


def test_php_socket_pins_and_signals_a_deferred_result(database, options):
    script = """
        foreach (range(0, 3) as $_) {
            $db = pg_connect($argv[1], PGSQL_CONNECT_FORCE_NEW);
            pg_send_query($db, "set time zone 'Asia/Tokyo'");
            [$sockets, $none] = [[pg_socket($db)], null];
            $readyCount = stream_select($sockets, $none, $none, 30);
            $results[] = [$readyCount, pg_result_status(pg_get_result($db), PGSQL_STATUS_STRING)];
            $results[] = @pg_connect($argv[1], PGSQL_CONNECT_FORCE_NEW);
            pg_close($db);
        }
        echo json_encode($results);
    """
    dsn, ini = database.dsn(**options), {"rpool.replace_pgsql": 1}
    completed = php.run(script, dsn, ini=ini, extensions=["pgsql"])
    assert json.loads(completed.stdout) == [[1, "SET"], False] * 4


def test_unpinned_borrower_survives_a_server_restart(options, open_pool):
    with Cluster() as cluster:
        pool = open_pool(cluster.dsn(**options | {"max_size": 2}))
        with pool.borrow(autocommit=True) as unpinned, pool.borrow(autocommit=True) as pinned:
            unpinned.execute("set work_mem = '7MB'")
            pinned.execute("select pg_advisory_lock(1)")
            for mode in ("fast", "immediate"):
                cluster.restart(mode)
                assert fetch_scalar(unpinned, "show work_mem") == "7MB"
            with pytest.raises(rpool.OperationalError):
                pinned.execute("select 1")


def test_release_of_a_revoked_connection_frees_no_second_slot(pool):
    first = pool.borrow()
    second = pool.borrow()
    pool.release(first)
    wait_for_stats(pool, borrowed=1, size=1)
    pool.release(second)
    wait_until(lambda: pool.stats()["idle"] == 1)


def test_several_readable_hosts_default_to_session_mode(database, keeper, open_pool):
    hosts = {"host": f"{database.host},{database.host}", "port": database.port}
    options = hosts | {"keeper": keeper.socket, "max_size": 1}
    pool = open_pool(database.dsn(**options))
    with pool.borrow(), pytest.raises(rpool.PoolTimeout):
        borrow_and_release(pool, 0.1)
    pool = open_pool(database.dsn(**options, target_session_attrs="read-write"))
    with pool.borrow():
        borrow_and_release(pool)


@pytest.mark.parametrize("option", [{"pool_mode": "statement"}, {"busy_poll": "maybe"}])
def test_invalid_option_is_named(database, option):
    with pytest.raises(rpool.Error, match=next(iter(option))):
        rpool.Pool(database.dsn(**option))


def test_function_that_is_newer_than_the_catalog_pins(database, pool):
    borrow_and_release(pool)
    database.run_sql("create function take_lock() returns void return pg_advisory_lock(7)")
    with pool.borrow(autocommit=True) as conn:
        conn.execute("select take_lock()")
        with pytest.raises(rpool.PoolTimeout, match="pinned by"):
            borrow_and_release(pool, 0.1)


def test_builtin_function_does_not_pin(pool):
    with pool.borrow(autocommit=True) as conn:
        conn.execute("select md5(name), now()::timestamp(3) from item, pg_class where not (true)")
        borrow_and_release(pool)


# Statements, and a setting whose value depends on more than the last statement that set it.
REPLAY_CASES = {
    "local_role": (
        [
            "set role pg_monitor",
            "begin; set local role none; set session_replication_role = replica; commit",
        ],
        "session_replication_role",
    ),
    "from_current": (
        ["begin; set local work_mem = '9MB'; set work_mem from current; commit"],
        "work_mem",
    ),
    "encoding_in_script": (["set client_encoding = 'latin1'; set app.name = 'é'"], "app.name"),
    "text_search": (
        [
            "set search_path = other",
            "set default_text_search_config = custom",
            "set search_path = public",
        ],
        "default_text_search_config",
    ),
    "temp_buffers": (["set temp_buffers = '9MB'"], "temp_buffers"),
    "discard_all": (["set work_mem = '9MB'", "discard all"], "app.other"),
    "select_into": (["select set_config('app.name', 'a', false) into copy"], "app.name"),
}


@pytest.mark.parametrize(("statements", "name"), REPLAY_CASES.values(), ids=REPLAY_CASES)
def test_setting_survives_or_pins(database, open_pool, statements, name):
    def read_setting(conn, before_read=lambda: None):
        for sql in statements:
            conn.execute(sql)
        before_read()
        return fetch_scalar(conn, "select current_setting(%s, true)", [name])

    def leave_residue():
        with suppress(rpool.PoolTimeout), pool.borrow(0.3, autocommit=True) as other:
            other.execute("set app.other = 1; create temp table scratch as select 1")

    database.run_sql(
        "create schema other; create text search configuration other.custom (copy = english)"
    )
    with database.connect() as fresh:
        expected = read_setting(fresh)
    database.run_sql("drop table if exists copy")
    pool = open_pool(database.dsn(max_size=1, pool_mode="transaction"))
    with pool.borrow(autocommit=True) as conn:
        assert read_setting(conn, leave_residue) == expected


def test_stored_call_of_currval_makes_inserts_pin(database, pool):
    database.run_sql("create function last_id() returns bigint return currval('item_id_seq')")
    with pool.borrow(autocommit=True) as conn:
        conn.execute("insert into item (name) values ('a') returning id")
        with pytest.raises(rpool.PoolTimeout, match="pinned by sequence"):
            borrow_and_release(pool, 0.1)


def test_cancel_ends_the_wait_of_a_revoked_borrower(pool):
    with pool.borrow(autocommit=True) as revoked, pool.borrow() as holder:
        holder.execute("select 1")
        statement = run_in_thread(revoked.execute, "select 1")
        wait_for_stats(pool, waiting=1)
        revoked.cancel()
        assert statement.exception(20).sqlstate == "57014"


def test_interrupted_borrower_is_revoked(database, options):
    async def interrupt_and_borrow():
        async with (
            rpool.AsyncPool(database.dsn(**options)) as pool,
            pool.borrow(autocommit=True) as conn,
        ):
            await conn.execute("set work_mem = '7MB'")
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(conn.execute("select pg_sleep(2)"), 0.2)
            async with pool.borrow():
                pass
            return await fetch_scalar_async(conn, "show work_mem")

    assert asyncio.run(interrupt_and_borrow()) == "7MB"


def test_revoked_borrower_can_drop_a_database_with_idle_connections(
    postgres, pool, options, open_pool
):
    other = postgres.create_database()
    borrow_and_release(open_pool(other.dsn(**options)))
    with pool.borrow(autocommit=True) as conn:
        borrow_and_release(pool)
        conn.execute(f"drop database {other.dbname}")
