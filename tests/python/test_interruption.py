"""Interrupting a blocking call with a signal, or from another thread."""

import contextlib
import gc
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import rpool
from support.concurrency import Interrupted, send_signal_when
from support.proxy import TO_CLIENT, FaultProxy
from support.queries import count_sleeping_backends, fetch_item_ids, fetch_scalar
from support.wait import wait_for_stats, wait_until


def test_sigint_cancels_query_on_server(item_database, write_script):
    source = """
        import signal, sys, rpool

        signal.signal(signal.SIGINT, signal.default_int_handler)
        with rpool.connect(sys.argv[1], autocommit=True) as conn:
            conn.execute("insert into item select 1 from pg_sleep(600)")
    """
    command = [sys.executable, write_script(source), item_database.dsn()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: count_sleeping_backends(item_database))
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[1].endswith("KeyboardInterrupt\n")
    wait_until(lambda: not count_sleeping_backends(item_database))
    assert fetch_item_ids(item_database) == []


@pytest.mark.parametrize("autocommit", [False, True])
def test_signal_handler_exception_cancels_query_and_keeps_connection_usable(database, autocommit):
    with rpool.connect(database.dsn(), autocommit=autocommit) as conn:
        with (
            pytest.raises(Interrupted),
            send_signal_when(lambda: count_sleeping_backends(database)),
        ):
            conn.execute("select 'stale', pg_sleep(600)")
        wait_until(lambda: not count_sleeping_backends(database))
        conn.rollback()
        assert fetch_scalar(conn, "select 'fresh'") == "fresh"


@pytest.mark.direct
def test_interrupted_block_exits_when_network_stalls(item_database, monkeypatch):
    monkeypatch.setattr("rpool._transaction._CANCEL_TIMEOUT", 0.1)
    for block in [contextlib.nullcontext, rpool.Transaction]:
        with FaultProxy(item_database) as proxy:
            with (
                pytest.raises(Interrupted),
                send_signal_when(lambda: count_sleeping_backends(item_database)),
            ):
                with rpool.connect(proxy.dsn()) as conn, block(conn):
                    conn.execute("select 1")
                    proxy.stall(TO_CLIENT)
                    conn.execute("select pg_sleep(600)")
            assert conn.closed
            wait_until(lambda: not count_sleeping_backends(item_database))


def test_signal_handler_that_returns_does_not_cancel_query(database):
    def is_waiting():
        return database.fetch_scalar("select count(*) from pg_locks where not granted")

    with database.connect() as holder, rpool.connect(database.dsn()) as conn:
        holder.execute("select pg_advisory_lock(1)")
        with send_signal_when(is_waiting, lambda *_: holder.close()):
            assert fetch_scalar(conn, "select 'done', pg_advisory_lock(1)") == "done"


def test_signal_interrupts_unbounded_result(database):
    def is_sending():
        return database.fetch_scalar(
            "select count(*) from pg_stat_activity"
            " where datname = current_database() and query like 'select g%'"
        )

    # CPython ignores a handler's exception inside the weakref callbacks of earlier garbage.
    gc.collect()
    with rpool.connect(database.dsn(), autocommit=True) as conn:
        with pytest.raises(Interrupted), send_signal_when(is_sending):
            conn.execute("select generate_series(1, 1e12)")
        assert fetch_scalar(conn, "select 1") == 1


@pytest.mark.session_mode
def test_signal_interrupts_borrow(database):
    with rpool.Pool(database.dsn(), max_size=1) as pool:
        with (
            pool.borrow(),
            pytest.raises(Interrupted),
            send_signal_when(lambda: pool.stats()["waiting"]),
        ):
            pool.borrow()
        wait_for_stats(pool, waiting=0, borrowed=0, idle=1)


@pytest.mark.parametrize(
    ("stop", "error"), [("cancel", rpool.errors.QueryCanceled), ("close", rpool.OperationalError)]
)
def test_other_thread_can_cancel_or_close_running_query(database, stop, error):
    with rpool.Pool(database.dsn(), max_size=1) as pool, ThreadPoolExecutor(1) as threads:
        with pool.borrow(autocommit=True) as conn:
            query = threads.submit(conn.execute, "select pg_sleep(600)")
            wait_until(lambda: count_sleeping_backends(database))
            getattr(conn, stop)()
            assert type(query.exception(60)) is error
        with pool.borrow() as conn:
            assert fetch_scalar(conn, "select 1") == 1
        assert not count_sleeping_backends(database)


def test_released_connection_cannot_cancel_next_borrower(database):
    with rpool.Pool(database.dsn(), max_size=1) as pool:
        with pool.borrow() as old:
            pid = old.info.backend_pid
        with pool.borrow() as conn, send_signal_when(lambda: True, lambda *_: old.cancel()):
            assert fetch_scalar(conn, "select pg_backend_pid(), pg_sleep(0.2)") == pid
