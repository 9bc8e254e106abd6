"""What psycopg_pool's own suite does not cover: the reset, `configure`, and changing arguments."""

import pytest

import rpool
from rpool import _psycopg_pool as psycopg_pool
from rpool.rows import scalar_row
from support.queries import fetch_scalar


def test_configure_state_outlives_reset_and_borrowers_state_does_not(item_database):
    def configure(conn):
        conn.execute("insert into item values (1)")
        conn.execute("set work_mem = '7MB'")
        conn.commit()
        conn.row_factory = scalar_row
        conn.autocommit = True

    with psycopg_pool.ConnectionPool(item_database.dsn(), min_size=1, configure=configure) as pool:
        for _ in range(3):
            with pool.connection(timeout=5) as conn:
                assert conn.execute("show work_mem").fetchone() == "7MB"
                assert conn.execute("show lock_timeout").fetchone() == "0"
                conn.execute("set work_mem = '9MB'; set lock_timeout = 5")
                conn.row_factory = rpool.rows.dict_row


def test_configure_runs_at_each_borrow_if_its_state_cannot_be_restored(database):
    def configure(conn):
        conn.execute("create temp table scratch as select 7 as n")
        conn.commit()

    with psycopg_pool.ConnectionPool(database.dsn(), min_size=1, configure=configure) as pool:
        for _ in range(3):
            with pool.connection(timeout=5) as conn:
                assert fetch_scalar(conn, "delete from scratch returning n") == 7


def test_pools_with_same_arguments_have_separate_limits(database):
    first, second = (psycopg_pool.ConnectionPool(database.dsn(), min_size=1) for _ in range(2))
    with first, second, first.connection() as one, second.connection(timeout=10) as other:
        query = "select pg_backend_pid()"
        assert fetch_scalar(one, query) != fetch_scalar(other, query)


@pytest.mark.direct
def test_new_pool_inherits_neither_borrowers_nor_counters_of_closed_one(database):
    with psycopg_pool.ConnectionPool(database.dsn(), min_size=0, max_size=1) as closed_pool:
        conn = closed_pool.getconn()
    for _ in range(2):
        with psycopg_pool.ConnectionPool(database.dsn(), min_size=0, max_size=1) as pool:
            with pool.connection(timeout=10):
                assert pool.get_stats()["connections_num"] == 1
    closed_pool.putconn(conn)


def test_resize_changes_limit(database):
    with psycopg_pool.ConnectionPool(database.dsn(), min_size=1) as pool:
        with pool.connection() as conn, pytest.raises(psycopg_pool.PoolTimeout):
            conn.execute("select 1")
            pool.getconn(timeout=0.05)
        pool.resize(1, 2)
        with pool.connection() as conn, pool.connection(timeout=10):
            conn.execute("select 1")
        stats = pool.pop_stats()
        assert (stats["pool_max"], stats["requests_num"], stats["requests_errors"]) == (2, 4, 1)
        assert pool.get_stats()["requests_num"] == 0


def test_with_block_commits_without_releasing_pools_connection(item_database):
    with psycopg_pool.ConnectionPool(item_database.dsn(), min_size=1) as pool:
        conn = pool.getconn()
        with pytest.raises(ZeroDivisionError), conn:
            conn.execute("insert into item values (1)")
            raise ZeroDivisionError
        with conn:
            conn.execute("insert into item values (2)")
        assert not conn.closed
        pool.putconn(conn)
        assert conn.closed
    assert item_database.run_sql("select id from item") == [(2,)]


@pytest.mark.parametrize("close_returns", [False, True])
def test_close_retires_connection_unless_close_returns(database, close_returns):
    pids = set()
    with psycopg_pool.ConnectionPool(
        database.dsn(), min_size=1, close_returns=close_returns
    ) as pool:
        for _ in range(2):
            with pool.connection() as conn:
                pids.add(fetch_scalar(conn, "select pg_backend_pid()"))
                conn.close()
    assert len(pids) == (1 if close_returns else 2)


def test_kwargs_function_is_called_again_after_failed_login(database):
    passwords = ["expired", database.password]
    with psycopg_pool.ConnectionPool(
        database.dsn(), kwargs=lambda: {"password": passwords.pop(0)}, min_size=0, max_size=1
    ) as pool:
        for _ in range(3):
            with pool.connection() as conn:
                assert fetch_scalar(conn, "select 1") == 1
    assert passwords == []


async def test_overridden_connect_supplies_arguments_and_connections_are_reused(database):
    class TokenConnection(rpool.AsyncConnection):
        @classmethod
        async def connect(cls, conninfo, **options):
            options |= {"password": database.password, "row_factory": scalar_row}
            return await super().connect(conninfo, **options)

    dsn, pids = database.dsn(password=None), set()
    async with psycopg_pool.AsyncConnectionPool(
        dsn, connection_class=TokenConnection, min_size=1
    ) as pool:
        for _ in range(3):
            async with pool.connection(timeout=5) as conn:
                pids.add(await (await conn.execute("select pg_backend_pid()")).fetchone())
    assert [type(pid) for pid in pids] == [int]
