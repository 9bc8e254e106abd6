"""PHP requests that hold two connections of one pool."""

from concurrent.futures import ThreadPoolExecutor

from support.fpm import Fpm
from support.wait import wait_until

PAGE = """
try {
    $session = new PDO(getenv('DSN'));
    $session->beginTransaction();
    $session->query("select pg_sleep($_GET[seconds])");
    echo (new PDO(getenv('DSN')))->query('select 1')->fetchColumn();
} catch (Rpool\\PoolTimeout $error) {
    echo json_encode($error->getMessage());
}
"""


def test_more_workers_than_connections_are_all_served(database, keeper):
    dsn = database.pdo_dsn(keeper=keeper.socket, max_size=4)
    with Fpm(16, env={"DSN": dsn}) as fpm, ThreadPoolExecutor(16) as clients:
        assert fpm.request_json(PAGE, seconds=0) == 1
        responses = clients.map(lambda _: fpm.request_json(PAGE, seconds=0.01), range(100))
        assert list(responses) == [1] * 100


def test_deadlock_fails_one_worker_at_once(database, keeper):
    dsn = database.pdo_dsn(keeper=keeper.socket, max_size=2, borrow_timeout=3600)
    page = PAGE.replace("pg_sleep($_GET[seconds])", "pg_advisory_xact_lock_shared(1)")
    with (
        Fpm(2, env={"DSN": dsn}) as fpm,
        ThreadPoolExecutor(2) as clients,
        database.connect() as barrier,
    ):
        barrier.execute("select pg_advisory_lock(1)")
        requests = [clients.submit(fpm.request_json, page) for _ in range(2)]
        wait_until(lambda: len(database.run_sql("select 1 from pg_locks where not granted")) == 2)
        barrier.execute("select pg_advisory_unlock(1)")
        served, refused = sorted(str(request.result(60)) for request in requests)
    assert served == "1"
    assert "deadlock: every connection is held" in refused
    wait_until(lambda: "refused a borrow" in keeper.read_log())
