"""Threads that share pools and connections. On free-threaded CPython they run in parallel."""

import asyncio
import gc
import sys
import sysconfig
import threading
from datetime import date
from decimal import Decimal

import pytest

import rpool
from rpool.rows import dict_row
from support.concurrency import run_in_thread
from support.process import run_python
from support.wait import wait_for_stats

THREAD_COUNT = 8

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture(autouse=True)
def switch_threads_often():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def run_in_parallel(function, thread_count=THREAD_COUNT):
    """Call `function(index)` on each thread at the same time, and return the results."""
    barrier = threading.Barrier(thread_count)

    def run(index):
        barrier.wait()
        return function(index)

    futures = [run_in_thread(run, index) for index in range(thread_count)]
    return [future.result(timeout=120) for future in futures]


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="CPython has a GIL")
def test_import_leaves_gil_disabled():
    program = "import rpool, sys; print(sys._is_gil_enabled())"
    assert run_python("-W", "error", "-c", program).stdout == "False\n"
    # Otherwise a module that another test imported has made this file's threads take turns.
    assert not sys._is_gil_enabled()


def test_borrowers_get_their_own_results_and_session_state(item_database):
    def borrow_repeatedly(index):
        for number in range(index * 1000, index * 1000 + 150):
            with pool.borrow(row_factory=dict_row) as conn:
                assert conn.execute("show lock_timeout").fetchone() == {"lock_timeout": "0"}
                conn.execute(f"set lock_timeout = {number + 1}")
                conn.execute("insert into item values (%s, %s)", [number, str(index)])
                values = {"a": Decimal(number), "b": date.fromordinal(number + 1), "c": [number]}
                sql = f"select %(a)s as a, %(b)s as b, %(c)s as c -- {number % 20}"
                assert conn.execute(sql, values).fetchall() == [values]
            if number % 100 == 0:
                gc.collect()

    with rpool.Pool(item_database.dsn(), max_size=3) as pool:
        run_in_parallel(borrow_repeatedly)
        with pool.borrow() as conn:
            counts = conn.execute("select count(*) from item group by name").fetchall()
    assert counts == [(150,)] * THREAD_COUNT


@pytest.mark.parametrize("has_python_loader", [False, True])
def test_threads_query_and_inspect_one_connection(conn, has_python_loader):
    if has_python_loader:
        conn.adapters.register_loader("int4", lambda data: int(data))
    is_done = threading.Event()

    def query_repeatedly(index):
        for _ in range(200):
            rows = conn.execute("select %s::int from generate_series(1, 50)", [index]).fetchall()
            assert rows == [(index,)] * 50

    def inspect_repeatedly():
        while not is_done.is_set():
            assert not conn.closed
            assert conn.info.parameter_status("client_encoding") == "UTF8"

    inspector = run_in_thread(inspect_repeatedly)
    try:
        run_in_parallel(query_repeatedly, 3)
    finally:
        is_done.set()
    inspector.result()


def test_release_during_use_by_other_threads_frees_the_slot(shared_database):
    def use_or_release(index):
        if index == 0:
            is_in_use.wait()
            conn.close()
        elif index == 1:
            while not conn.closed:
                is_in_use.set()
        else:
            with pytest.raises(rpool.OperationalError, match="released"):
                while True:
                    conn.info.parameter_status("client_encoding")

    with rpool.Pool(shared_database.dsn(), max_size=1) as pool:
        # The references keep a destructor from hiding a missed release.
        connections = []
        for _ in range(50):
            connections.append(conn := pool.borrow(timeout=30))
            is_in_use = threading.Event()
            run_in_parallel(use_or_release, 3)
        wait_for_stats(pool, borrowed=0)


def test_event_loops_of_many_threads_share_one_pool(shared_database):
    async def fetch(pool, number):
        async with pool.borrow() as conn:
            return (await (await conn.execute("select %s", [number])).fetchone())[0]

    async def fetch_concurrently(numbers):
        pool = rpool.AsyncPool(shared_database.dsn(), max_size=3)
        return await asyncio.gather(*(fetch(pool, number) for number in numbers))

    def run_loops(index):
        numbers = list(range(index * 10, index * 10 + 10))
        for _ in range(20):
            assert asyncio.run(fetch_concurrently(numbers)) == numbers

    run_in_parallel(run_loops)


@pytest.mark.direct
def test_concurrent_first_borrows_start_one_object_pool_worker():
    class CountingPool(rpool.ObjectPool):
        def _start_worker(self, receiver):
            started.append(self)
            super()._start_worker(receiver)

    def borrow_repeatedly(index):
        for _ in range(10):
            with pool.borrow() as owners:
                owners.append(index)
                assert owners == [index]
                owners.clear()

    started = []
    for pool_count in range(1, 101):
        with CountingPool(list, max_size=2) as pool:
            run_in_parallel(borrow_repeatedly, 4)
        assert len(started) == pool_count
