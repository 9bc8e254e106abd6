"""No session state of one borrower is visible to the next."""

from contextlib import suppress

import pytest

import rpool
from support import php
from support.fpm import Fpm
from support.queries import (
    borrow_and_fetch_scalar,
    fetch_scalar,
    get_backend_pid,
    get_error_sqlstate,
)
from support.wait import wait_until

USERS_SQL = "select current_user || '/' || session_user"


@pytest.mark.parametrize(
    "change", ["set role {}", "set session authorization {}", "select become('{}')"]
)
def test_role_is_reset_on_release(database, pool, create_role, change):
    role = create_role()
    database.run_sql(
        "create function become(text) returns text return set_config('role', $1, false)"
    )
    backend = get_backend_pid(pool)
    with pool.borrow() as conn:
        conn.execute(change.format(role))
        assert fetch_scalar(conn, "select current_user") == role
    assert (borrow_and_fetch_scalar(pool, USERS_SQL), get_backend_pid(pool)) == (
        "rpool/rpool",
        backend,
    )


@pytest.mark.parametrize("source", ["alter role", "options"])
@pytest.mark.parametrize("change", ["select 1", "set role none", "set role {}"])
def test_default_role_is_restored_on_release(database, open_pool, create_role, source, change):
    default, other = create_role(), create_role()
    user = create_role(f"in role {default}, {other}")
    if source == "alter role":
        database.run_sql(f"alter role {user} set role {default}")
    options = f"-c role={default}" if source == "options" else None
    pool = open_pool(database.dsn(user=user, options=options))
    backend = get_backend_pid(pool)
    with pool.borrow() as conn:
        conn.execute(change.format(other))
    assert (borrow_and_fetch_scalar(pool, USERS_SQL), get_backend_pid(pool)) == (
        f"{default}/{user}",
        backend,
    )


def test_advisory_locks_are_released_without_next_borrow(database, pool):
    with pool.borrow() as conn:
        conn.execute("select pg_advisory_lock(7), pg_advisory_lock(7), pg_advisory_lock_shared(8)")
        backend = fetch_scalar(conn, "select pg_backend_pid()")
        assert not database.fetch_scalar("select pg_try_advisory_lock(7)")
    wait_until(
        lambda: database.fetch_scalar("select pg_try_advisory_lock(7) and pg_try_advisory_lock(8)")
    )
    assert database.list_backend_pids() == [backend]


def test_transaction_of_crashed_request_is_not_committed_by_next_request(database):
    database.run_sql("create table note (text text)")
    script = """
        $db = new PDO(getenv('DSN'));
        $db->beginTransaction();
        $db->prepare('insert into note values (?)')->execute([$_GET['text']]);
        echo $db->query('select pg_backend_pid()')->fetchColumn();
        $_GET['text'] === 'dies' ? no_such_function() : $db->commit();
    """
    with Fpm(env={"DSN": database.pdo_dsn()}) as fpm:
        crashed, committed = (fpm.request(script, {"text": text}) for text in ("dies", "lives"))
    assert crashed.text == committed.text != ""
    assert database.run_sql("select text from note") == [("lives",)]


def test_freeing_pdo_does_not_affect_transaction_of_another_pdo(database):
    database.run_sql("create table note (text text)")
    script = """
        $options = [PDO::ATTR_PERSISTENT => (bool) $argv[2]];
        $kept = new PDO($argv[1], options: $options);
        $kept->beginTransaction();
        $kept->exec("insert into note values ('kept')");
        $freed = new PDO($argv[1], options: $options);
        $freed->query('select 1');
        $freed = null;
        $kept->commit();
    """
    for persistent in ("0", "1"):
        php.run(script, database.pdo_dsn(), persistent)
    assert database.fetch_scalar("select count(*) from note") == 2


@pytest.mark.parametrize(
    "change", ["set work_mem = '1MB'; set lock_timeout = 0", "reset all", "discard all"]
)
def test_startup_options_and_init_sql_apply_after_every_reset(database, open_pool, change):
    pool = open_pool(
        database.dsn(options="-c work_mem=9MB"),
        init_sql="set lock_timeout = '3s'; prepare mine as select 42",
    )
    backend = get_backend_pid(pool)
    for _ in range(3):
        with pool.borrow(autocommit=True) as conn:
            assert (
                fetch_scalar(conn, "show work_mem"),
                fetch_scalar(conn, "show lock_timeout"),
            ) == ("9MB", "3s")
            assert fetch_scalar(conn, "execute mine") == 42
            conn.execute(change)
    assert get_backend_pid(pool) == backend


@pytest.mark.parametrize("init_sql", ["select 1/0", "begin"])
def test_init_sql_error_or_open_transaction_fails_borrow(database, open_pool, init_sql):
    with pytest.raises(rpool.Error, match="init_sql"):
        get_backend_pid(open_pool(database, init_sql=init_sql))


def test_state_changed_inside_function_is_reset(database, pool):
    database.run_sql(
        """
        create sequence counter;
        create function change_state() returns int language plpgsql as $$ begin
            perform nextval('counter'), pg_advisory_lock(1), set_config('work_mem', '77MB', false);
            listen news;
            execute 'declare held cursor with hold for select 1';
            return 1;
        end $$
        """
    )
    backend = get_backend_pid(pool)
    assert borrow_and_fetch_scalar(pool, "select change_state()") == 1
    with pool.borrow(autocommit=True) as conn:
        assert fetch_scalar(conn, "select pg_backend_pid()") == backend
        assert fetch_scalar(conn, "show work_mem") == "4MB"
        assert fetch_scalar(conn, "select count(*) from pg_listening_channels()") == 0
        assert (
            fetch_scalar(
                conn, "select count(*) from pg_locks where pid = %s and objsubid = 1", [backend]
            )
            == 0
        )
        assert get_error_sqlstate(conn, "select lastval()") == "55000"
        assert get_error_sqlstate(conn, "fetch held") == "34000"


@pytest.mark.parametrize(
    "change",
    [
        "set default_transaction_read_only = on; set default_transaction_isolation = serializable",
        "set search_path = shadow, pg_catalog",
        "set client_min_messages = debug5; set debug_print_plan = on",
        "set client_encoding = 'LATIN1'; set standard_conforming_strings = off",
        "create temp table leftover ()",
        "begin; select 1/0",
        "begin; savepoint rpool; set local work_mem = '1MB'",
        "set statement_timeout = 1",
        "set idle_session_timeout = '1s'",
    ],
)
def test_reset_restores_session_regardless_of_settings(database, pool, change):
    database.run_sql(
        "create schema shadow;"
        "create function shadow.pg_advisory_unlock_all() returns void return null::void"
    )
    state = """
        select array(select name || setting from pg_settings), pg_my_temp_schema(),
            (select count(*) from pg_locks where locktype = 'advisory' and pid = pg_backend_pid())
    """
    with pool.borrow() as conn:
        fresh = conn.execute(state).fetchone()
    conn = pool.borrow(autocommit=True)
    with suppress(rpool.DataError, rpool.OperationalError):
        conn.execute(f"select pg_advisory_lock(1); {change}")
    pool.release(conn)
    with pool.borrow() as conn:
        assert conn.execute(state).fetchone() == fresh


def test_reset_works_after_its_prepared_statement_is_replaced(database, pool):
    borrow_and_fetch_scalar(pool, "select 1")
    with pool.borrow(autocommit=True) as conn:
        name = fetch_scalar(
            conn, "select name from pg_prepared_statements where statement = 'RESET ALL'"
        )
        conn.execute(f"deallocate {name}; prepare {name} as select 1; set work_mem = '77MB'")
    assert borrow_and_fetch_scalar(pool, "show work_mem") == "4MB"
