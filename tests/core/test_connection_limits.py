"""rpool's idle connections must not cause "too many connections" errors."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import rpool
from support import php
from support.concurrency import run_in_thread
from support.fpm import Fpm
from support.postgres import Cluster
from support.queries import borrow_and_fetch_scalar, get_backend_pid, get_connect_error
from support.wait import wait_until

APPLICATION_NAMES_SQL = (
    "select application_name from pg_stat_activity where application_name like 'tenant%' order by 1"
)
IS_REUSED_SCRIPT = """
    $pid = fn () => (new PDO($argv[1]))->query('select pg_backend_pid()')->fetchColumn();
    echo json_encode($pid() === $pid());
"""


@pytest.fixture(scope="module")
def small_server():
    with Cluster({"max_connections": 50}) as server:
        yield server


def test_server_keeps_the_most_recently_used_idle_connections(database, open_pool):
    pools = [open_pool(database.dsn(application_name=f"tenant{n:02}")) for n in range(70)]
    for pool in pools:
        get_backend_pid(pool)
        get_backend_pid(pools[0])
    expected = [(f"tenant{n:02}",) for n in [0, *range(6, 70)]]
    wait_until(lambda: database.run_sql(APPLICATION_NAMES_SQL) == expected)


def test_bursts_in_many_pools_stay_within_descriptor_limit(database):
    script = """
import resource, sys, rpool
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
pools = [rpool.Pool(sys.argv[1], application_name=f"tenant{n}") for n in range(10)]
for pool in pools:
    for conn in [pool.borrow() for _ in range(10)]:
        pool.release(conn)
"""
    subprocess.run([sys.executable, "-c", script, database.dsn()], check=True, timeout=120)


def test_php_worker_reuses_recent_pools_and_bounds_idle_connections(database):
    script = """
        $db = new PDO(getenv('DSN') . ";application_name=tenant$_GET[n]");
        echo $db->query('select pg_backend_pid()')->fetchColumn();
    """
    with Fpm(env={"DSN": database.pdo_dsn()}) as fpm:
        backend_pids = [fpm.request_json(script, n=n) for n in range(10, 22)]
        assert [fpm.request_json(script, n=n) for n in (19, 20, 21)] == backend_pids[-3:]
        expected = [(f"tenant{n}",) for n in range(13, 22)]
        wait_until(lambda: database.run_sql(APPLICATION_NAMES_SQL) == expected, timeout=8)


def test_create_database_does_not_evict_connections_to_other_servers(
    database, small_server, open_pool
):
    pool = open_pool(database)
    backend_pid = get_backend_pid(pool)
    with rpool.connect(small_server.dsn(), autocommit=True) as admin:
        admin.execute("create database unrelated")
    assert get_backend_pid(pool) == backend_pid


@pytest.mark.parametrize("min_size", [0, 1])
def test_too_many_connections_error_evicts_idle_connections_of_other_pools(
    database, create_role, open_pool, min_size
):
    user = create_role("connection limit 2")
    for n in range(6):
        assert (
            borrow_and_fetch_scalar(
                open_pool(
                    database.dsn(user=user, application_name=f"tenant{n}", min_size=min_size)
                ),
                "select 1",
            )
            == 1
        )


def test_too_many_connections_error_is_retried_until_slot_is_free(
    postgres, database, create_role, open_pool
):
    user = create_role("connection limit 1")
    limit_error = f'too many connections for role "{user}"'
    with database.replace(user=user).connect():
        assert limit_error in get_connect_error(database.dsn(user=user, connect_timeout=2))
        assert limit_error in get_connect_error(database.dsn(user=user, borrow_timeout=2))
        before = postgres.read_log().count(limit_error)
        future = run_in_thread(
            borrow_and_fetch_scalar, open_pool(database.dsn(user=user)), "select 1"
        )
        wait_until(lambda: postgres.read_log().count(limit_error) > before + 2)
    assert future.result(60) == 1
    assert postgres.read_log().count(limit_error) < 200


@pytest.mark.parametrize(("other_connection_count", "is_reused"), [(5, True), (42, False)])
def test_php_does_not_pool_connections_near_max_connections(
    small_server, other_connection_count, is_reused
):
    with ExitStack() as stack:
        for _ in range(other_connection_count):
            stack.enter_context(small_server.connect())
        assert php.run_json(IS_REUSED_SCRIPT, small_server.pdo_dsn()) == is_reused


@pytest.mark.parametrize("limited", ["role {user}", "database {dbname}"])
@pytest.mark.parametrize(("other_connection_count", "is_reused"), [(1, True), (4, False)])
def test_php_does_not_pool_connections_near_role_or_database_limit(
    database, create_role, limited, other_connection_count, is_reused
):
    limited_database = database.replace(user=create_role())
    database.run_sql(f"alter {limited.format(**vars(limited_database))} connection limit 5")
    with ExitStack() as stack:
        for _ in range(other_connection_count):
            stack.enter_context(limited_database.connect())
        assert php.run_json(IS_REUSED_SCRIPT, limited_database.pdo_dsn()) == is_reused


def test_php_connects_without_select_privilege_on_catalogs(database, create_role):
    user = create_role()
    database.run_sql("revoke select on pg_roles, pg_database from public")
    completed = php.run(IS_REUSED_SCRIPT, database.pdo_dsn(user=user))
    assert completed.stdout == "true"
    assert "permission denied for view pg_roles" in completed.stderr


@pytest.mark.parametrize("command", ["drop database {}", "create database {0}_copy template {0}"])
def test_idle_connections_do_not_block_drop_or_copy_of_database(
    postgres, database, open_pool, command
):
    get_backend_pid(open_pool(database))
    with rpool.connect(postgres.dsn(), autocommit=True) as admin:
        admin.execute(command.format(database.dbname))
    count = postgres.fetch_scalar(
        "select count(*) from pg_database where datname ~ %s", [f"^{database.dbname}(_copy)?$"]
    )
    assert count == (0 if command.startswith("drop") else 2)


def test_min_size_does_not_block_drop_database(postgres, database, open_pool):
    get_backend_pid(open_pool(database, min_size=2, max_size=2))
    with rpool.connect(postgres.dsn(), autocommit=True) as admin:
        admin.execute(f"drop database {database.dbname}")


def test_200_fpm_workers_share_50_connections_without_errors(small_server):
    small_server.run_sql("create table visit (worker int)")
    script = """
        $db = new PDO(getenv('DSN'));
        $db->prepare('insert into visit select ? from pg_sleep(0.02)')->execute([getmypid()]);
        echo 'true';
    """
    # Refused workers retry in no order, so one may wait for the whole load, whose duration depends
    # on the machine. Idle connections outlive that wait: if they fill the server, it times out.
    dsn = small_server.pdo_dsn("pgsql", borrow_timeout=100, idle_timeout=600)
    with Fpm(200, env={"DSN": dsn}, ini={"rpool.replace_pgsql": 1}) as fpm:
        with ThreadPoolExecutor(200) as clients:
            assert all(clients.map(lambda _: fpm.request_json(script), range(1000)))
        # The idle workers leave a connection slot for this query.
        visits, workers = small_server.run_sql(
            "select count(*), count(distinct worker) from visit"
        )[0]
    assert visits == 1000
    assert workers > 150
