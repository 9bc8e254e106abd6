"""Detection and replacement of dead, unresponsive and expired connections."""

import signal
import time
from contextlib import ExitStack

import pytest

import rpool
from support import php
from support.concurrency import run_in_thread
from support.fpm import Fpm
from support.postgres import Cluster
from support.queries import (
    assert_no_leaked_slots,
    borrow_and_fetch_scalar,
    fetch_scalar,
    get_backend_pid,
    get_connect_error,
)
from support.wait import wait_until


def fill_pool(pool, size):
    with ExitStack() as stack:
        conns = [stack.enter_context(pool.borrow()) for _ in range(size)]
        return {fetch_scalar(conn, "select pg_backend_pid()") for conn in conns}


@pytest.mark.parametrize("idle_seconds", [0, 1.1], ids=["reset unanswered", "idle"])
def test_black_holed_idle_connections_are_replaced_within_borrow_timeout(
    proxy, open_pool, idle_seconds
):
    # Twelve sequential validation timeouts would exceed `borrow_timeout`.
    pool = open_pool(proxy, max_size=12, borrow_timeout=15)
    for _ in range(3):
        conns = [pool.borrow(autocommit=True) for _ in range(12)]
        for conn in conns:
            conn.execute("select 1")
            pool.release(conn)
    conns = [pool.borrow(autocommit=True) for _ in range(12)]
    for conn in conns:
        conn.execute("select 1")
    if not idle_seconds:
        proxy.black_hole()
    for conn in conns:
        pool.release(conn)
    time.sleep(idle_seconds)
    proxy.black_hole()
    assert borrow_and_fetch_scalar(pool, "select 1") == 1
    assert len(proxy.links) > 12
    assert_no_leaked_slots(pool, 12)


@pytest.mark.parametrize("sslmode", ["disable", "require"])
def test_killed_idle_backends_are_replaced_without_error(database, open_pool, sslmode):
    pool = open_pool(database.dsn(sslmode=sslmode), max_size=3)
    for _ in range(3):
        before = fill_pool(pool, 3)
        database.kill_backends()
        assert fill_pool(pool, 3).isdisjoint(before)


def test_idle_session_timeout_causes_no_borrower_error(database, open_pool):
    pool = open_pool(database.dsn(options="-c idle_session_timeout=1500"))
    first = get_backend_pid(pool)
    wait_until(lambda: first not in database.list_backend_pids())
    assert get_backend_pid(pool) != first


@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_server_restart_causes_no_borrower_error(open_pool, mode):
    script = "echo (new PDO(getenv('DSN')))->query('select 1')->fetchColumn();"
    with Cluster() as server, Fpm(env={"DSN": server.pdo_dsn()}) as fpm:
        pool = open_pool(server, max_size=3)
        fill_pool(pool, 3)
        assert fpm.request_json(script) == 1
        server.restart(mode)
        assert_no_leaked_slots(pool, 3)
        assert fpm.request_json(script) == 1


def test_stopped_server_fails_borrow_immediately_and_pool_recovers(open_pool):
    with Cluster() as server:
        pool = open_pool(server, borrow_timeout=200)
        get_backend_pid(pool)
        server.stop()
        with pytest.raises(rpool.OperationalError, match="Connection refused") as raised:
            get_backend_pid(pool)
        assert not isinstance(raised.value, rpool.PoolTimeout)
        server.start()
        assert borrow_and_fetch_scalar(pool, "select 1") == 1


def test_connect_is_retried_while_server_starts_up(open_pool):
    with Cluster() as server, server.connect() as last_client:
        server.process.terminate()
        wait_until(lambda: "smart shutdown" in server.read_log())
        assert "shutting down" in get_connect_error(server.dsn(connect_timeout=1))
        assert server.read_log().count("the database system is shutting down") > 1
        last_client.close()
        server.process.wait(60)
        (server.data / "standby.signal").touch()
        server.settings["hot_standby"] = "off"
        server.is_ready = lambda: "entering standby mode" in server.read_log()
        server.start()
        future = run_in_thread(
            borrow_and_fetch_scalar, open_pool(server, borrow_timeout=100), "select 1"
        )
        wait_until(
            lambda: server.read_log().count("FATAL:  the database system is not accepting") > 1
        )
        (server.data / "promote").touch()
        server.process.send_signal(signal.SIGUSR1)
        assert future.result(100) == 1


def test_begin_reports_connection_lost_while_borrowed(database):
    script = """
        $db = new PDO($argv[1]);
        $pid = $db->query('select pg_backend_pid()')->fetchColumn();
        (new PDO($argv[2]))->query("select pg_terminate_backend($pid, 30000)");
        try { $db->beginTransaction(); } catch (PDOException $error) { echo $error->getMessage(); }
    """
    output = php.run(script, database.pdo_dsn(), database.pdo_dsn("pgsql")).stdout
    assert "terminating connection" in output


def test_max_lifetime_has_jitter(database, open_pool):
    size, lifetime = 16, 3
    pool = open_pool(database, min_size=size, max_size=size, max_lifetime=lifetime)
    fill_pool(pool, size)
    ages = {}
    with database.connect() as monitor:

        def all_have_expired():
            sql = "select pid, extract(epoch from now() - backend_start) from pg_stat_activity"
            alive = {pid: age for pid, age in monitor.execute(sql) if pid in first}
            ages.update(alive)
            return not alive

        first = set(database.list_backend_pids())
        wait_until(all_have_expired)
    assert max(ages.values()) - min(ages.values()) > lifetime * 0.02
    wait_until(lambda: len(database.list_backend_pids()) == size)


def test_resume_fails_if_parked_connection_was_lost(database, pool):
    conn = pool.borrow()
    conn.execute("select 1")
    token = pool.park(conn)
    database.kill_backends()
    with pytest.raises(rpool.Error):
        pool.resume(token)
    assert_no_leaked_slots(pool, 1)
