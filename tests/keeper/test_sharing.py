"""What the keeper's clients share, and what stays isolated."""

import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import rpool
from support.keeper import Keeper
from support.process import get_peak_rss_megabytes
from support.queries import fetch_scalar_in_transaction, get_backend_pid
from support.service import UNPRIVILEGED
from support.tls import get_authority
from support.wait import wait_until


def test_next_client_gets_reset_backend_with_cached_statements(
    database, keeper, sslmode, spawn_worker, open_pool
):
    dsn = database.dsn(keeper=keeper.socket, sslmode=sslmode, max_size=1)
    worker_backend_pid = spawn_worker(dsn).run(
        "with pool.borrow(autocommit=True) as conn:\n"
        "    for _ in range(2): result = conn.execute('select pg_backend_pid()').fetchone()[0]\n"
        "    conn.execute('set work_mem = 777')"
    )
    pool = open_pool(dsn)
    assert get_backend_pid(pool) == worker_backend_pid
    assert pool.stats()["cache_hits"] == 1
    assert fetch_scalar_in_transaction(pool, "show work_mem") == "4MB"
    ssl = fetch_scalar_in_transaction(
        pool, "select ssl from pg_stat_ssl where pid = pg_backend_pid()"
    )
    assert ssl == (sslmode == "require")


def test_transaction_parked_by_one_client_is_resumed_by_another(
    database, keeper, sslmode, spawn_worker, open_pool
):
    database.run_sql("create table step (n int)")
    dsn = database.dsn(keeper=keeper.socket, sslmode=sslmode)
    first = spawn_worker(dsn)
    token = first.run(
        "conn = pool.borrow(); conn.execute('insert into step values (1)');"
        " result = pool.park(conn)"
    )
    first.kill()
    pool = open_pool(dsn)
    assert fetch_scalar_in_transaction(pool, "select count(*) from step") == 0
    with pool.resume(token) as conn:
        conn.execute("insert into step values (2)")
    assert database.run_sql("select n from step order by n") == [(1,), (2,)]
    with pytest.raises(rpool.Error, match="no parked transaction"):
        pool.resume(token)


def test_wrong_password_gets_no_idle_or_parked_connection(database, keeper, open_pool):
    pool = open_pool(database.dsn(keeper=keeper.socket))
    conn = pool.borrow()
    conn.execute("select 1")
    get_backend_pid(pool)
    token = pool.park(conn)
    wrong_password_pool = open_pool(database.dsn(keeper=keeper.socket, password="not-it"))
    with pytest.raises(rpool.OperationalError, match="password authentication failed"):
        wrong_password_pool.borrow()
    with pytest.raises(rpool.Error, match="no parked transaction"):
        wrong_password_pool.resume(token)
    pool.release(pool.resume(token))
    assert database.password not in keeper.read_log()
    assert "not-it" not in keeper.read_log()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can run a second user's process")
def test_keeper_rejects_other_uid_despite_socket_permissions(keeper):
    keeper.directory.chmod(0o755)
    keeper.socket.chmod(0o666)
    listen = "import socket, sys; s = socket.socket(socket.AF_UNIX); s.connect(sys.argv[1])"
    command = ["/usr/bin/python3", "-c", f"{listen}; print(s.recv(99))", keeper.socket]
    assert subprocess.check_output(command, cwd="/", **UNPRIVILEGED) == b"b''\n"
    wait_until(
        lambda: (
            f"refused a worker: the peer runs as uid {UNPRIVILEGED['user']}" in keeper.read_log()
        )
    )


def test_client_bypasses_keeper_of_other_uid_and_logs_once(
    database, foreign_keeper, open_pool, caplog
):
    pool = open_pool(database.dsn(keeper=foreign_keeper.socket))
    assert [fetch_scalar_in_transaction(pool, "select 1") for _ in range(3)] == [1, 1, 1]
    wait_until(lambda: "another user's" in caplog.text)
    assert caplog.text.count("connecting directly") == 1
    assert foreign_keeper.stats() == []


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "SSL_CERT_DIR"])
def test_system_trust_store_is_the_clients(database, open_pool, monkeypatch, tmp_path, variable):
    path = tmp_path / "root.pem"
    path.write_bytes(get_authority().certificate.read_bytes())
    subprocess.run(["openssl", "rehash", tmp_path], check=True)
    trust = str(path if variable == "SSL_CERT_FILE" else tmp_path)
    options = {"host": "localhost", "sslrootcert": "system", "sslmode": "verify-full"}
    with Keeper(env={variable: trust}) as trusting_keeper, Keeper() as keeper:
        with pytest.raises(rpool.OperationalError, match="certificate verify failed"):
            open_pool(database.dsn(keeper=trusting_keeper.socket, **options)).borrow()
        monkeypatch.setenv(variable, trust)
        get_backend_pid(open_pool(database.dsn(keeper=keeper.socket, **options)))
        assert keeper.stats()[0]["borrows"] == 1


def test_blocked_login_does_not_delay_relayed_tls_queries(database, keeper, open_pool, tmp_path):
    fifo = tmp_path / "root.crt"
    os.mkfifo(fifo)
    dsn = database.dsn(keeper=keeper.socket, sslmode="require")
    with open_pool(dsn).borrow() as conn, ThreadPoolExecutor(2) as threads:
        blocked_dsn = database.dsn(keeper=keeper.socket, sslmode="require", sslrootcert=fifo)
        login = threads.submit(get_backend_pid, open_pool(blocked_dsn))
        # The login's thread blocks in `read` until the FIFO is closed.
        with fifo.open("wb") as writer:
            assert threads.submit(lambda: conn.execute("select 1").fetchone()).result(30) == (1,)
            assert not login.done()
            writer.write(get_authority().certificate.read_bytes())
        assert login.result(60) != conn.info.backend_pid


def test_transaction_with_15_mb_of_unread_notifications_is_parked(database, keeper, open_pool):
    database.run_sql("create table entry (n int)")
    pool = open_pool(database.dsn(keeper=keeper.socket))
    conn = pool.borrow()
    conn.execute("listen events")
    conn.execute(
        "select pg_notify('events', n || repeat('x', 7500)) from generate_series(1, 2000) n"
    )
    conn.commit()
    conn.execute("insert into entry values (1)")
    with pool.resume(pool.park(conn)) as resumed:
        resumed.commit()
        assert len(list(resumed.notifies(timeout=10, stop_after=2000))) == 2000
    assert database.fetch_scalar("select count(*) from entry") == 1


def test_clients_are_served_in_fifo_order(database, keeper, spawn_worker, open_pool):
    database.run_sql("create table served (id serial, who int)")
    dsn = database.dsn(keeper=keeper.socket, max_size=1, pool_mode="session")
    pool, workers = open_pool(dsn), [spawn_worker(dsn) for _ in range(4)]
    with pool.borrow():
        for index, worker in enumerate(workers):
            worker.start(
                f"with pool.borrow() as c: c.execute('insert into served (who) values ({index})')"
            )
            wait_until(lambda index=index: pool.stats()["waiting"] == index + 1)
    assert fetch_scalar_in_transaction(pool, "select array_agg(who order by id) from served") == [
        0,
        1,
        2,
        3,
    ]


def test_timeout_message_reports_connections_held_by_caller(database, keeper, open_pool):
    pool = open_pool(database.dsn(keeper=keeper.socket, max_size=1, pool_mode="session"))
    with pool.borrow(), pytest.raises(rpool.PoolTimeout) as timeout:
        pool.borrow(timeout=0.05)
    assert "each need two can starve each other" in str(timeout.value)
    assert "max_size=1: 1 borrowed" in str(timeout.value)
    assert f"{__file__}:" in str(timeout.value)


def test_connection_limit_evicts_idle_connection_of_other_pool(database, open_pool):
    with Keeper(max_connections=2) as keeper:
        one, two = (
            open_pool(database.dsn(keeper=keeper.socket, max_size=n, pool_mode="session"))
            for n in (5, 6)
        )
        with one.borrow(), one.borrow(), pytest.raises(rpool.PoolTimeout):
            one.borrow(timeout=0.05)
        with two.borrow():
            assert len(database.list_backend_pids()) == 2
        assert one.stats()["retired_evicted"] >= 1


def test_busy_pool_does_not_starve_other_pool_at_connection_limit(database, open_pool):
    with Keeper(max_connections=2) as keeper, ThreadPoolExecutor(6) as threads:
        busy, quiet = (open_pool(database.dsn(keeper=keeper.socket, max_size=n)) for n in (2, 3))
        stop_event = threading.Event()

        def run_load():
            while not stop_event.is_set():
                fetch_scalar_in_transaction(busy, "select pg_sleep(0.01)")

        loads = [threads.submit(run_load) for _ in range(6)]
        try:
            wait_until(lambda: busy.stats()["borrowed"] == 2 and busy.stats()["waiting"] >= 2)
            assert fetch_scalar_in_transaction(quiet, "select 7") == 7
        finally:
            stop_event.set()
        assert [load.result() for load in loads] == [None] * 6


def test_drop_database_retires_idle_connections_of_all_clients(
    postgres, keeper, spawn_worker, open_pool
):
    dropped_database = postgres.create_database()
    spawn_worker(dropped_database.dsn(keeper=keeper.socket)).run("pool.release(pool.borrow())")
    with open_pool(postgres.dsn(keeper=keeper.socket)).borrow(autocommit=True) as conn:
        conn.execute(f"drop database {dropped_database.dbname}")
    assert not postgres.run_sql(
        "select from pg_database where datname = %s", [dropped_database.dbname]
    )


def test_client_cancels_query_on_keeper_connection(database, keeper, sslmode, open_pool):
    pool = open_pool(database.dsn(keeper=keeper.socket, sslmode=sslmode))
    with pool.borrow(autocommit=True) as conn, ThreadPoolExecutor(1) as threads:
        sleep = threads.submit(conn.execute, "select pg_sleep(600)")
        wait_until(lambda: database.find_backends_running("pg_sleep"))
        conn.cancel()
        assert sleep.exception(30).sqlstate == "57014"
        assert conn.execute("select 1").fetchone() == (1,)
    assert pool.stats()["retired_cancelled"] == 1


def test_tls_relay_applies_backpressure_when_client_does_not_read(database, keeper, open_pool):
    pool = open_pool(database.dsn(keeper=keeper.socket, sslmode="require"))
    get_backend_pid(pool)
    before = get_peak_rss_megabytes(keeper.pid)
    rows = "copy (select repeat('x', 99999) from generate_series(1, 1000)) to stdout"
    blocked = "select count(*) from pg_stat_activity where wait_event = 'ClientWrite'"
    with pool.borrow() as conn, conn.cursor().copy(rows) as copy:
        wait_until(lambda: database.fetch_scalar(blocked))
        assert get_backend_pid(pool)
        assert sum(len(block) for block in copy) == 100_000_000
    assert get_peak_rss_megabytes(keeper.pid) - before < 5
    large_value = "y" * 20_000_000
    assert fetch_scalar_in_transaction(pool, "select %s", [large_value]) == large_value
