"""Many more workers than connections."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from support.fpm import Fpm
from support.postgres import HARNESS_APPLICATION_NAME
from support.process import get_peak_rss_megabytes
from support.queries import get_backend_pid
from support.wait import wait_until

PAGE = """
$db = new PDO(getenv('DSN'));
$db->beginTransaction();
$db->prepare('insert into visit values (?)')->execute([$_GET['n']]);
$backend = $db->query('select pg_backend_pid()')->fetchColumn();
$db->commit();
echo json_encode([getmypid(), $backend]);
"""

FORK_CLIENTS = """
import os
reader, writer = os.pipe()
for _ in range({0}):
    if not os.fork():
        with pool.borrow(timeout=120) as conn: row = conn.execute('select 1').fetchone()
        os.write(writer, bytes(row))
        os.close(writer)
        os.read(0, 1)
        os._exit(0)
os.close(writer)
with open(reader, 'rb') as results: result = sum(results.read({0}))
"""


def test_256_fpm_workers_share_8_backends_without_errors(database, keeper):
    database.run_sql("create table visit (n int primary key)")
    dsn = database.pdo_dsn(keeper=keeper.socket, max_size=8, borrow_timeout=120)
    stop_event, backend_counts = threading.Event(), []

    def sample_backend_count():
        count = (
            "select count(*) from pg_stat_activity"
            " where datname = current_database() and application_name <> %s"
        )
        with database.connect() as watcher:
            while not stop_event.wait(0.01):
                backend_counts.append(
                    watcher.execute(count, [HARNESS_APPLICATION_NAME]).fetchone()[0]
                )

    with Fpm(256, env={"DSN": dsn}) as fpm, ThreadPoolExecutor(257) as threads:
        wait_until(lambda: len(fpm.list_worker_pids()) == 256)
        fpm.request_json(PAGE, n=0)
        watcher = threads.submit(sample_backend_count)
        try:
            responses = list(threads.map(lambda n: fpm.request_json(PAGE, n=n), range(1, 3000)))
        finally:
            stop_event.set()
        watcher.result()
    workers, backends = map(set, zip(*responses, strict=True))
    assert len(workers) > 200
    assert len(backends) <= 8
    assert 1 <= max(backend_counts) <= 8
    assert database.fetch_scalar("select count(*) from visit") == 3000


def connect_clients(worker, size):
    """Fork `size` processes that each borrow once and stay connected to the keeper."""
    assert worker.run(FORK_CLIENTS.format(size)) == size


def test_keeper_uses_under_50_mb_with_1000_clients_and_100_connections(
    database, keeper, spawn_worker, open_pool
):
    dsn = database.dsn(keeper=keeper.socket, max_size=100, idle_timeout=600, borrow_timeout=120)
    pool = open_pool(dsn)
    with ExitStack() as stack:
        for _ in range(100):
            conn = stack.enter_context(pool.borrow(autocommit=True))
            conn.execute("select pg_backend_pid()")
            for n, _ in itertools.product(range(256), range(2)):
                conn.execute(f"select {n}")
    connect_clients(spawn_worker(dsn), 1000)
    assert len(database.list_backend_pids()) == 100
    assert len(list(Path(f"/proc/{keeper.pid}/fd").iterdir())) > 1100
    print(f"the keeper's peak: {get_peak_rss_megabytes(keeper.pid):.1f} MB")
    assert get_peak_rss_megabytes(keeper.pid) < 50


@pytest.mark.long
def test_keeper_cpu_per_borrow_does_not_grow_with_1000_clients(
    database, keeper, spawn_worker, open_pool
):
    dsn = database.dsn(keeper=keeper.socket)
    pool = open_pool(dsn)

    def measure_microseconds_per_borrow():
        def read_cpu_microseconds():
            return int(Path(f"/proc/{keeper.pid}/schedstat").read_text().split()[0]) / 1000

        before = read_cpu_microseconds()
        for _ in range(5000):
            get_backend_pid(pool)
        return (read_cpu_microseconds() - before) / 5000

    single_client_cost = min(measure_microseconds_per_borrow() for _ in range(5))
    connect_clients(spawn_worker(dsn), 1000)
    many_clients_cost = min(measure_microseconds_per_borrow() for _ in range(5))
    print(
        f"the keeper's time for a borrow: {single_client_cost:.1f} us alone,"
        f" {many_clients_cost:.1f} us among 1,000"
    )
    assert many_clients_cost < 1.5 * single_client_cost
