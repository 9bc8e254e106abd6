"""Crashes, stalls and protocol errors of the keeper and its clients."""

import asyncio
import os
import signal
import socket
import struct
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import rpool
from support.keeper import RPOOL, Keeper
from support.queries import fetch_scalar_in_transaction, get_backend_pid
from support.wait import wait_until


def connect_to_keeper(keeper):
    client = socket.socket(socket.AF_UNIX)
    client.settimeout(60)
    client.connect(str(keeper.socket))
    return client


def encode_frame(payload):
    return struct.pack(">I", len(payload)) + payload


@pytest.mark.parametrize("mid_query", [False, True])
def test_killed_client_frees_locks_and_slot_within_one_second(
    database, keeper, sslmode, spawn_worker, open_pool, mid_query
):
    database.run_sql("create table guarded (n int)")
    dsn = database.dsn(keeper=keeper.socket, sslmode=sslmode, max_size=1)
    pool = open_pool(dsn)

    def measure_recovery_seconds():
        worker = spawn_worker(dsn)
        worker.run("conn = pool.borrow(); conn.execute('insert into guarded values (1)')")
        if mid_query:
            worker.start("conn.execute('select pg_sleep(600)')")
            wait_until(lambda: database.find_backends_running("pg_sleep"))
        killed_at = time.monotonic()
        worker.kill()
        with pool.borrow() as conn:
            conn.execute("lock table guarded nowait")
            assert conn.execute("select count(*) from guarded").fetchone() == (0,)
        return time.monotonic() - killed_at

    # CPU load can delay one attempt, but a timer in the keeper would delay all five.
    assert any(measure_recovery_seconds() < 1 for _ in range(5))
    assert pool.stats()["retired_worker_lost"] >= 1


def test_keeper_crash_loses_no_commit_and_sharing_resumes_after_restart(
    database, keeper, spawn_worker, open_pool, caplog
):
    database.run_sql("create table entry (n int)")
    dsn = database.dsn(keeper=keeper.socket)
    pool = open_pool(dsn)
    with pool.borrow() as conn:
        conn.execute("insert into entry values (1)")
        keeper.kill()
        with pytest.raises(rpool.OperationalError, match="keeper is down"):
            pool.park(conn)
        conn.execute("insert into entry values (2)")
    assert [fetch_scalar_in_transaction(pool, "select count(*) from entry") for _ in range(3)] == [
        2,
        2,
        2,
    ]
    with pool.borrow() as conn:
        conn.execute("insert into entry values (3)")
        with pytest.raises(rpool.OperationalError, match="keeper was down"):
            pool.park(conn)
    assert database.fetch_scalar("select count(*) from entry") == 3
    wait_until(lambda: not database.list_backend_pids())
    wait_until(lambda: "connecting directly" in caplog.text)
    assert caplog.text.count("connecting directly") == 1

    assert keeper.socket.is_socket()
    keeper.start()
    backend_pid = get_backend_pid(pool)
    assert pool.stats()["idle"] == 1
    assert spawn_worker(dsn).run("result = pool.borrow().info.backend_pid") == backend_pid


def test_keeper_crash_fails_relayed_tls_transaction(database, keeper, open_pool):
    database.run_sql("create table entry (n int)")
    pool = open_pool(database.dsn(keeper=keeper.socket, sslmode="require"))
    conn = pool.borrow()
    conn.execute("insert into entry values (1)")
    keeper.kill()
    with pytest.raises(rpool.OperationalError):
        conn.commit()
    pool.release(conn)
    assert fetch_scalar_in_transaction(pool, "select count(*) from entry") == 0


def test_sigterm_waits_for_borrowed_connections(database, keeper, sslmode, open_pool):
    database.run_sql("create table entry (n int)")
    pool = open_pool(database.dsn(keeper=keeper.socket, sslmode=sslmode))
    with pool.borrow() as conn:
        keeper.process.terminate()
        wait_until(lambda: not keeper.socket.exists())
        conn.execute("insert into entry values (1)")
        assert fetch_scalar_in_transaction(pool, "select 1") == 1
        assert keeper.running
    assert keeper.process.wait(20) == 0
    assert database.fetch_scalar("select count(*) from entry") == 1
    wait_until(lambda: not database.list_backend_pids())


def test_second_keeper_refuses_socket_in_use(database, keeper, open_pool):
    command = [RPOOL, "keeper", "--socket", keeper.socket]
    second = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert second.returncode != 0
    assert "another keeper is already running" in second.stderr
    get_backend_pid(open_pool(database.dsn(keeper=keeper.socket)))
    assert len(keeper.stats()) == 1


def test_keeper_creates_socket_directory(database, open_pool):
    with Keeper(socket="run/rpool/keeper.sock") as keeper:
        get_backend_pid(open_pool(database.dsn(keeper=keeper.socket)))
        assert keeper.stats()[0]["borrows"] == 1


def test_keeper_does_not_remove_regular_file_at_socket_path(tmp_path):
    path = tmp_path / "notes"
    path.write_text("keep me")
    command = [RPOOL, "keeper", "--socket", path]
    completed = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert "not a socket" in completed.stderr
    assert path.read_text() == "keep me"


@pytest.mark.parametrize(
    ("sends_handshake", "payload", "expected_log"),
    [
        (False, encode_frame(b"\x07rpool 0"), 'version mismatch: the peer uses "rpool 0"'),
        (True, encode_frame(b"0123456789")[:-3], "truncated frame"),
        (True, b"\x7f\xff\xff\xff", "frame of 2147483647 bytes"),
        (True, encode_frame(b"\xff\xff"), "malformed frame"),
    ],
)
def test_protocol_error_disconnects_only_that_client(
    database, keeper, open_pool, sends_handshake, payload, expected_log
):
    with (
        open_pool(database.dsn(keeper=keeper.socket)).borrow() as conn,
        connect_to_keeper(keeper) as client,
    ):
        handshake = client.recv(1000)
        client.sendall(handshake * sends_handshake + payload)
        client.shutdown(socket.SHUT_WR)
        assert client.recv(1000) == b""
        wait_until(lambda: f"dropped worker {os.getpid()}: {expected_log}" in keeper.read_log())
        assert conn.execute("select 1").fetchone() == (1,)


def test_stalled_client_does_not_block_other_clients(database, keeper, spawn_worker, open_pool):
    dsn = database.dsn(keeper=keeper.socket, max_size=2)
    stopped = spawn_worker(dsn)
    stopped.run("conn = pool.borrow()")
    stopped.process.send_signal(signal.SIGSTOP)
    with connect_to_keeper(keeper) as client:
        client.sendall(client.recv(1000) + b"\0\0")
        pool = open_pool(dsn)
        assert len({get_backend_pid(pool) for _ in range(20)}) == 1
        wait_until(lambda: "I/O timeout of 10 s expired" in keeper.read_log())
    stopped.process.send_signal(signal.SIGCONT)
    assert stopped.run("result = conn.execute('select 1').fetchone()[0]") == 1


def test_stopped_waiter_loses_its_connection_after_its_timeout(
    database, keeper, spawn_worker, open_pool
):
    dsn = database.dsn(keeper=keeper.socket, pool_mode="session", max_size=1)
    pool, stopped = open_pool(dsn), spawn_worker(dsn)
    with pool.borrow():
        stopped.start(
            "try: pool.borrow(timeout=2)\nexcept rpool.PoolTimeout as error: result = str(error)"
        )
        wait_until(lambda: pool.stats()["waiting"] == 1)
        stopped.process.send_signal(signal.SIGSTOP)
    assert fetch_scalar_in_transaction(pool, "select 1") == 1
    stopped.process.send_signal(signal.SIGCONT)
    assert "borrow_timeout" in stopped.process.stdout.readline()
    assert stopped.run("result = pool.borrow().execute('select 1').fetchone()[0]") == 1


def test_stopped_keeper_raises_errors_without_blocking_event_loop(database, keeper):
    async def call_stopped_keeper():
        async with rpool.AsyncPool(database.dsn(keeper=keeper.socket)) as pool:
            assert pool.stats()["borrows"] == 0
            keeper.process.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, keeper.pid, os.WSTOPPED)
            for function in (pool.stats, rpool.metrics):
                with pytest.raises(rpool.PoolTimeout, match=r"did not respond within 0\.500 s"):
                    function()
            clear_task = asyncio.ensure_future(pool.clear())
            await asyncio.sleep(0.05)
            assert not clear_task.done()
            with pytest.raises(rpool.PoolTimeout, match="did not respond"):
                await clear_task

    asyncio.run(call_stopped_keeper())


def test_client_connects_directly_on_version_mismatch(database, tmp_path, open_pool, caplog):
    received = []

    def serve_other_version():
        with listener.accept()[0] as client:
            client.sendall(encode_frame(b"\x07rpool 9"))
            received.extend(iter(lambda: client.recv(1000), b""))

    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(tmp_path / "s"))
        listener.listen()
        server_thread = threading.Thread(target=serve_other_version)
        server_thread.start()
        assert (
            fetch_scalar_in_transaction(open_pool(database.dsn(keeper=tmp_path / "s")), "select 1")
            == 1
        )
        server_thread.join()
    wait_until(lambda: 'version mismatch: the peer uses "rpool 9"' in caplog.text)
    assert database.password.encode() not in b"".join(received)


def test_keeper_at_descriptor_limit_rejects_only_new_clients(database, spawn_worker, open_pool):
    with Keeper(wrapper=["prlimit", "--nofile=40:40"]) as keeper:
        dsn = database.dsn(keeper=keeper.socket)
        pool = open_pool(dsn)
        backend_pid = get_backend_pid(pool)
        with ExitStack() as clients:
            while handshake := (client := clients.enter_context(connect_to_keeper(keeper))).recv(
                1000
            ):
                client.sendall(handshake)
            wait_until(lambda: "refused a worker: Too many open files" in keeper.read_log())
            assert get_backend_pid(pool) == backend_pid
            assert spawn_worker(dsn).run("result = pool.borrow().info.backend_pid") != backend_pid
        wait_until(lambda: len(os.listdir(f"/proc/{keeper.pid}/fd")) < 30)
        assert spawn_worker(dsn).run("result = pool.borrow().info.backend_pid") == backend_pid


def test_borrows_succeed_while_keeper_is_out_of_descriptors(database, sslmode, open_pool):
    with Keeper(wrapper=["prlimit", "--nofile=56:56"]) as keeper:
        pool = open_pool(database.dsn(keeper=keeper.socket, sslmode=sslmode, max_size=30))
        barrier = threading.Barrier(30, timeout=60)

        def hold_connection(_):
            with pool.borrow() as conn:
                barrier.wait()
                return conn.execute("select 1").fetchone()[0]

        with ThreadPoolExecutor(30) as threads:
            assert sum(threads.map(hold_connection, range(60))) == 60
        assert "Too many open files" in keeper.read_log()


def test_client_at_descriptor_limit_gets_error_and_leaks_no_slot(
    database, keeper, spawn_worker, open_pool
):
    dsn = database.dsn(keeper=keeper.socket, max_size=1)
    message = spawn_worker(dsn).run(
        "import resource\n"
        "pool.release(pool.borrow())\n"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))\n"
        "try: pool.borrow()\n"
        "except rpool.OperationalError as error: result = str(error)"
    )
    assert "too many open files in this process" in message
    assert fetch_scalar_in_transaction(open_pool(dsn), "select 1") == 1
