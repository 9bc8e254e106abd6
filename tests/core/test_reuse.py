"""Common workloads keep their backend and their cached statements."""

import asyncio
import time
from contextlib import ExitStack

import pytest

import rpool
from support.clients import CATALOG_CHANGE_DELAY, DRIVERS, create_client
from support.keeper import Keeper
from support.postgres import Cluster
from support.queries import fetch_scalar_async
from support.wait import wait_until

REQUEST_COUNT = 1000


def assert_one_backend(database, client):
    assert client.get_stats()["opened"] == 1
    assert len(database.list_backend_pids()) == 1


def assert_cache_hits(client, query_count):
    """Over 90% of the `query_count` queries, and of all cache lookups, were hits."""
    stats = client.get_stats()
    assert stats["cache_hits"] > 0.9 * query_count
    assert stats["cache_hits"] > 0.9 * (stats["cache_hits"] + stats["cache_misses"])


@pytest.mark.parametrize("is_local", [False, True], ids=["session", "transaction"])
def test_tenant_per_request_with_row_security(database, create_role, open_client, is_local):
    database.run_sql(f"""
        create table document (tenant int primary key, title text);
        insert into document select n, 'title ' || n from generate_series(0, {REQUEST_COUNT}) n;
        alter table document enable row level security;
        create policy by_tenant on document using (tenant = current_setting('app.tenant')::int);
        grant select on document to public;
    """)
    client = open_client(user=create_role(), max_size=None)
    for tenant in range(REQUEST_COUNT):
        with client.request(transaction=is_local):
            client.execute(f"select set_config('app.tenant', %s, {is_local})", str(tenant))
            assert client.execute("select title from document").rows == [(f"title {tenant}",)]
    assert_one_backend(database, client)
    assert_cache_hits(client, REQUEST_COUNT)


def test_writes_to_table_with_updated_at_trigger(database, open_client):
    database.run_sql("""
        create table item (id serial primary key, price int, updated_at timestamptz);
        create function set_updated_at() returns trigger language plpgsql
            as $$ begin new.updated_at := now(); return new; end $$;
        create trigger set_updated_at before insert or update on item
            for each row execute function set_updated_at();
    """)
    client = open_client(max_size=None)
    for index in range(REQUEST_COUNT):
        with client.request(transaction=index % 2 == 0):
            id = client.fetch_scalar("insert into item (price) values (%s) returning id", 1)
            update = "update item set price = %s where id = %s returning updated_at = now()"
            assert client.fetch_scalar(update, 2, id) is True
    assert_one_backend(database, client)
    assert_cache_hits(client, 2 * REQUEST_COUNT)


def test_laravel_connect_time_settings(database, open_client):
    settings = [
        "set session characteristics as transaction isolation level read committed",
        "set names 'utf8'",
        "set time zone 'Asia/Tokyo'",
        'set search_path to "shop", "public"',
        "set synchronous_commit to 'off'",
    ]
    database.run_sql("create schema shop; create table shop.item as select 1 as id")
    client = open_client(max_size=None)
    for _ in range(REQUEST_COUNT):
        with client.request():
            for sql in settings:
                client.execute(sql)
            assert client.execute('select * from "item" where "id" = %s', 1).rows == [(1,)]
    assert_one_backend(database, client)
    assert_cache_hits(client, REQUEST_COUNT)


def test_temporary_table_in_each_request(database, open_client):
    client = open_client(max_size=None)
    for index in range(REQUEST_COUNT):
        column_type, value = [("int", 7), ("varchar(3)", "007")][index // 10 % 2]
        with client.request():
            client.execute(f"create temp table scratch (value {column_type})")
            client.execute("insert into scratch values (%s)", "007")
            assert client.execute("select value from scratch").rows == [(value,)]
    assert_one_backend(database, client)


def test_busy_event_loop_does_not_reduce_cache_hits(database):
    async def block_loop():
        while True:
            time.sleep(0.006)
            await asyncio.sleep(0)

    async def count_cache_hits():
        async with rpool.AsyncPool(database.dsn(), max_size=1) as pool:
            async with pool.borrow(autocommit=True) as conn:
                blocker = asyncio.create_task(block_loop())
                for number in range(200):
                    assert await fetch_scalar_async(conn, "select %s::int", [number]) == number
                blocker.cancel()
            return pool.stats()["cache_hits"]

    assert asyncio.run(count_cache_hits()) >= 198


TEMPORARY_OBJECTS = """
    create temp table scratch (id serial primary key, value int default 1 check (value > 0));
    create temp view scratch_view as select * from scratch;
    create type pg_temp.mood as enum ('ok');
    create domain pg_temp.positive as int default 1 check (value > 0);
    create function pg_temp.keep_row() returns trigger language plpgsql
        as $$ begin return new; end $$;
    create trigger keep_row before insert on scratch
        for each row execute function pg_temp.keep_row();
    create policy all_rows on scratch using (true);
"""


def run_requests_until_change_applies(clients):
    """Run requests for longer than a catalog change may take, and return `catalog_loads`."""
    deadline = time.monotonic() + CATALOG_CHANGE_DELAY
    while True:
        is_last = time.monotonic() > deadline
        with ExitStack() as requests:
            for client in clients:
                requests.enter_context(client.request())
                assert client.fetch_scalar("select count(*) from item") == 0
        if is_last:
            return clients[0].get_stats()["catalog_loads"]
        time.sleep(0.02)


@pytest.mark.parametrize("worker_count", [0, 4], ids=["direct", "keeper"])
def test_catalog_is_loaded_once_for_each_change(worker_count):
    # A cluster of its own, as a change to a role anywhere in it is a catalog change.
    with Cluster() as cluster, ExitStack() as stack:
        # The function names `item` and `scratch`, so their columns are part of the fingerprint.
        cluster.run_sql("""
            create table item (id int);
            create function count_rows() returns bigint language plpgsql
                as $$ begin return (select count(*) from item, scratch); end $$;
        """)
        keeper = stack.enter_context(Keeper()).socket if worker_count else None
        clients = [
            stack.enter_context(create_client(driver, cluster, keeper=keeper, max_size=4))
            for driver in ["php"] * worker_count or ["python"]
        ]
        clients[0].run_request("select 1")
        # `pool_mode=transaction` needs the catalog for the first statement.
        assert clients[0].get_stats()["catalog_loads"] == bool(keeper)
        clients[0].warm_up()
        assert clients[0].get_stats()["catalog_loads"] == 1

        stack.enter_context(cluster.connect()).execute(TEMPORARY_OBJECTS)
        with clients[0].request():
            clients[0].run_script(TEMPORARY_OBJECTS)
        assert run_requests_until_change_applies(clients) == 1

        cluster.run_sql("create function answer() returns int return 42")
        assert run_requests_until_change_applies(clients) == 2
        assert run_requests_until_change_applies(clients) == 2


def test_reset_does_not_wait_for_deferrable_snapshot(database, client):
    database.run_sql("create table item (id int)")
    client.warm_up()
    with database.connect() as writer:
        writer.execute("begin isolation level serializable; insert into item values (1)")
        for _ in range(3):
            with client.request():
                assert client.fetch_scalar("show transaction_isolation") == "read committed"
                client.execute("select pg_advisory_lock(1)")
                client.execute(
                    "set session characteristics as transaction"
                    " isolation level serializable, read only, deferrable"
                )
            wait_until(lambda: database.fetch_scalar("select pg_try_advisory_xact_lock(1)"))
        assert client.run_request("select 1") == 1
        assert client.get_stats()["opened"] == 1


def test_backend_with_unresponsive_reset_is_cancelled(database, open_client):
    client = open_client(init_sql="select pg_advisory_xact_lock(pg_backend_pid())")
    with database.connect() as other:
        with client.request():
            pid = client.fetch_scalar("select pg_backend_pid()")
            other.execute("select pg_advisory_lock(%s)", [pid])
        new_pid = client.run_request("select pg_backend_pid()")
        wait_until(lambda: database.list_backend_pids() == [new_pid])


@pytest.mark.long
def test_min_size_is_restored_after_long_idle_period_and_outage():
    with Cluster() as cluster, ExitStack() as stack:
        clients = [
            stack.enter_context(
                create_client(driver, cluster, min_size=2, max_size=None, idle_timeout=None)
            )
            for driver in DRIVERS
        ]
        for client in clients:
            assert client.run_request("select 1") == 1
        time.sleep(62)
        cluster.stop()
        time.sleep(2)
        cluster.start()
        wait_until(lambda: len(cluster.list_backend_pids()) == 2 * len(clients))
        wait_until(lambda: all(client.get_stats()["idle"] == 2 for client in clients))


@pytest.mark.parametrize("extension", ["hstore", "ltree"])
def test_extension_does_not_disable_the_cache(database, client, extension):
    database.run_sql(f"create extension {extension}; create table item as select 1 id")
    client.warm_up("select id from item where id = %s", 1)
    assert client.get_stats()["cache_hits"] > 0


@pytest.mark.parametrize(
    "command",
    [
        "'insert into ' || tg_table_name || '_audit select ($1).*'",
        "format('insert into %s_audit select ($1).*', tg_relid::regclass)",
    ],
)
def test_audit_trigger_with_dynamic_sql_reuses_its_backend(database, client, command):
    database.run_sql(f"""
        create table item (pid int); create table item_audit (pid int);
        create function audit() returns trigger language plpgsql
            as $$ begin execute {command} using new; return new; end $$;
        create trigger audit after insert on item for each row execute function audit();
    """)
    client.warm_up()
    client.warm_up("insert into item values (pg_backend_pid())")
    assert database.fetch_scalar("select count(distinct pid) from item_audit") == 1


def test_setting_that_init_sql_defines_causes_no_move(database, open_client):
    database.run_sql("create table item (id int)")
    client = open_client(init_sql="set app.user_id = ''")
    for _ in range(5):
        with client.request(transaction=True):
            client.execute("insert into item values (1)")
            client.execute("set local app.user_id = '7'")
    assert client.get_stats()["moves"] == 0
