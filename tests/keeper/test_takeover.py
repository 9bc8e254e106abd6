"""Replacing a running keeper."""

import os
import signal
import socket
import subprocess
import threading
import urllib.request
from contextlib import ExitStack, suppress

import pytest

import rpool
from support import ROOT
from support.concurrency import run_in_thread
from support.keeper import RPOOL, Keeper
from support.queries import get_backend_pid
from support.wait import wait_until


@pytest.fixture
def take_over():
    with ExitStack() as stack:

        def take_over(predecessor, **options):
            successor = Keeper(socket=predecessor.socket, **options)
            successor.arguments.append("--takeover")
            stack.enter_context(successor)
            wait_until(lambda: "is listening" in successor.read_log())
            return successor

        yield take_over


@pytest.mark.parametrize(("max_size", "max_connections"), [(1, None), (9, 1)])
def test_successor_counts_connections_of_its_predecessors(
    database, sslmode, open_pool, take_over, max_size, max_connections
):
    with Keeper(max_connections) as first:
        pool = open_pool(
            database.dsn(
                keeper=first.socket, sslmode=sslmode, max_size=max_size, pool_mode="session"
            )
        )
        with pool.borrow() as conn:
            waiter = run_in_thread(get_backend_pid, pool)
            wait_until(lambda: pool.stats()["waiting"] == 1)
            second = take_over(first, max_connections=max_connections)
            wait_until(lambda: pool.stats()["waiting"] == 1)
            with pytest.raises(rpool.PoolTimeout):
                pool.borrow(timeout=0.2)
            conn.execute("select 1")
            with pytest.raises(rpool.OperationalError, match="is stopping"):
                pool.park(conn)
            assert conn.execute("select 1").fetchone() == (1,)
            assert len(database.list_backend_pids()) == 1
        assert [waiter.result(60)] == database.list_backend_pids()
        assert first.process.wait(20) == 0
        assert second.stats()[0]["borrows"] == 1


def test_no_borrow_bypasses_the_keeper_during_takeovers(
    database, keeper, open_pool, take_over, caplog
):
    pool, stop_event = open_pool(database.dsn(keeper=keeper.socket, max_size=3)), threading.Event()
    backend_counts = []

    def borrow_until_stopped():
        while not stop_event.is_set():
            with pool.borrow() as conn:
                count = "select count(*) from pg_stat_activity where datname = current_database()"
                backend_counts.append(conn.execute(count).fetchone()[0])

    with pool.borrow():
        borrowers = [run_in_thread(borrow_until_stopped) for _ in range(8)]
        try:
            for _ in range(3):
                take_over(keeper)
                wait_until(lambda: sum(stats["borrows"] for stats in keeper.stats()) > 20)
        finally:
            stop_event.set()
        for borrower in borrowers:
            borrower.result(60)
    assert max(backend_counts) == 3
    assert "connecting directly" not in caplog.text


def test_pause_carries_over_to_successor(database, keeper, open_pool, take_over):
    subprocess.run([RPOOL, "pause", "--socket", keeper.socket], check=True)
    take_over(keeper)
    with pytest.raises(rpool.PoolTimeout, match="paused"):
        open_pool(database.dsn(keeper=keeper.socket)).borrow(timeout=0.05)


def test_sigusr2_starts_successor_that_notifies_systemd_and_serves_metrics(
    database, open_pool, tmp_path
):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(tmp_path / "notify"))
        manager.settimeout(60)
        with Keeper(metrics=True, env={"NOTIFY_SOCKET": str(tmp_path / "notify")}) as keeper:
            assert manager.recv(99).decode() == f"MAINPID={keeper.pid}\nREADY=1"
            try:
                keeper.process.send_signal(signal.SIGUSR2)
                successor_pid = int(manager.recv(99).split()[0].removeprefix(b"MAINPID="))
                assert successor_pid != keeper.pid
                assert keeper.process.wait(20) == 0
                get_backend_pid(open_pool(database.dsn(keeper=keeper.socket)))
                wait_until(lambda: keeper.read_log().count("metrics are at") == 2)
                with urllib.request.urlopen(f"http://{keeper.metrics_address}/metrics") as response:
                    assert b"rpool_borrows_total{" in response.read()
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(keeper.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("file_name", "unit"),
    [("rpool-keeper.service",) * 2, ("rpool-keeper@.service", "rpool-keeper@shop.service")],
)
def test_systemd_unit_is_valid(tmp_path, file_name, unit):
    text = (ROOT / "packaging" / file_name).read_text()
    (tmp_path / unit).write_text(text.replace("/usr/bin/rpool", str(RPOOL)))
    command = ["systemd-analyze", "verify", tmp_path / unit]
    completed = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "rpool-keeper" not in completed.stderr
