"""`rpool clear`, `rpool pause` and `rpool unpause`."""

import subprocess

import pytest

import rpool
from support.concurrency import run_in_thread
from support.keeper import RPOOL
from support.queries import get_backend_pid
from support.wait import wait_until


def run_command(keeper, *arguments):
    command = [RPOOL, *arguments, "--socket", keeper.socket]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)


def test_clear_retires_the_connections_of_every_pool(database, keeper, open_pool):
    pools = [open_pool(database.dsn(keeper=keeper.socket, max_size=size)) for size in (1, 2)]
    before = {get_backend_pid(pool) for pool in pools}
    assert run_command(keeper, "clear").returncode == 0
    assert before.isdisjoint(get_backend_pid(pool) for pool in pools)


def test_pause_closes_connections_and_queues_borrowers_until_unpause(database, keeper, open_pool):
    pool = open_pool(database.dsn(keeper=keeper.socket))
    with pool.borrow(autocommit=True) as idle:
        assert run_command(keeper, "pause").returncode == 0
        assert run_command(keeper, "unpause").returncode == 0
        assert idle.execute("select 1").fetchone() == (1,)
    with pool.borrow() as conn:
        conn.execute("select 1")
        completed = run_command(keeper, "pause", "--timeout", "0")
        assert (completed.returncode, "open connections: 1" in completed.stderr) == (1, True)
        assert conn.execute("select 1").fetchone() == (1,)
    assert run_command(keeper, "pause").returncode == 0
    assert database.list_backend_pids() == []
    with pytest.raises(rpool.PoolTimeout, match="paused"):
        pool.borrow(timeout=0.05)
    waiter = run_in_thread(get_backend_pid, pool)
    wait_until(lambda: pool.stats()["waiting"] == 1)
    assert run_command(keeper, "unpause").returncode == 0
    assert [waiter.result(60)] == database.list_backend_pids()


@pytest.mark.parametrize("command", ["clear", "pause", "unpause"])
def test_command_fails_without_keeper(keeper, command):
    keeper.kill()
    completed = run_command(keeper, command)
    assert (completed.returncode, "no keeper at" in completed.stderr) == (1, True)


def test_root_may_control_another_users_keeper(foreign_keeper):
    for arguments in (["clear"], ["pause"], ["unpause"], ["top", "--json"]):
        assert run_command(foreign_keeper, *arguments).returncode == 0
    wait_until(lambda: "sent Unpause" in foreign_keeper.read_log())
