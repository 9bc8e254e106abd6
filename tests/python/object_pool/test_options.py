"""Object pools: arguments, maintenance, stats and types."""

import asyncio

import pytest

import rpool
from support import ROOT
from support.process import run_python
from support.wait import wait_for_stats, wait_until

from .recorder import (
    Recorder,
)

pytestmark = pytest.mark.direct


def test_maintenance_runs_without_a_borrower(recorder):
    with recorder.create_pool(min_size=2, max_lifetime=0.05):
        wait_until(lambda: len(recorder.closed) >= 4)
    with Recorder().create_pool(min_size=1, idle_timeout=0.05) as pool:
        with pool.borrow(), pool.borrow():
            pass
        wait_for_stats(pool, retired_idle_timeout=1, size=1)


def test_max_waiting_and_leak_warning_name_the_borrower(recorder, caplog):
    with recorder.create_pool(max_size=1, max_waiting=0, leak_warning=0.05) as pool, pool.borrow():
        with pytest.raises(
            rpool.PoolTimeout, match=f"^no object .*max_waiting=0 exceeded.*{__file__}"
        ):
            pool.borrow()
        wait_until(lambda: f"the object borrowed at {__file__}" in caplog.text)


def test_stats_and_metrics_have_the_names_of_pool(recorder):
    with recorder.create_pool(name='cache "a"', max_size=7) as pool, pool.borrow():
        assert pool.stats().keys() <= rpool.Pool("host=/nonexistent").stats().keys()
        samples = [line for line in rpool.metrics().splitlines() if r'"cache \"a\""' in line]
        values = {line.partition("{")[0]: line.rpartition(" ")[2] for line in samples}
        assert (values["db_client_connection_max"], values["rpool_borrows_total"]) == ("7", "1")


@pytest.mark.parametrize(
    ("arguments", "error_class", "message"),
    [
        ({"park_timeout": 1}, rpool.ProgrammingError, 'no option "park_timeout"'),
        ({"host": "db"}, rpool.ProgrammingError, 'no option "host"'),
        ({"keeper": None}, rpool.ProgrammingError, 'no option "keeper"'),
        ({"max_size": 0}, rpool.ProgrammingError, "invalid max_size"),
        ({"min_size": 3, "max_size": 2}, rpool.ProgrammingError, "greater than max_size"),
        ({"name": ""}, rpool.ProgrammingError, "name must not be empty"),
        ({"create": None}, TypeError, "create must be callable"),
        ({"check": True}, TypeError, "check must be callable"),
        ({"reset": asyncio.sleep}, TypeError, "reset is a coroutine function"),
    ],
)
def test_invalid_argument_is_refused_by_name(arguments, error_class, message):
    with pytest.raises(error_class, match=message):
        rpool.ObjectPool(**{"create": object} | arguments)


def test_object_type_is_inferred_by_mypy(write_script, tmp_path):
    source = """
        from typing_extensions import assert_type

        import rpool

        class Client: ...

        async def connect() -> Client:
            return Client()

        with rpool.ObjectPool(Client, reset=lambda client: assert_type(client, Client)) as pool:
            with pool.borrow() as client:
                assert_type(client, Client)
            assert_type(pool.borrow(), rpool.Lease[Client])
            pool.release(1)  # type: ignore[arg-type]

        async def main() -> None:
            async with rpool.AsyncObjectPool(connect).borrow() as client:
                assert_type(client, Client)
            assert_type((await rpool.AsyncObjectPool(Client).borrow()).object, Client)
    """
    cache = ROOT / "build/mypy"
    run_python("-m", "mypy", "--strict", "--cache-dir", cache, write_script(source), cwd=tmp_path)
