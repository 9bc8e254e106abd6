"""An engine's checkouts are rpool's borrows, sync and asyncio."""

import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from sqlalchemy import NullPool, QueuePool, create_engine, event, exc, text
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.util import greenlet_spawn

import rpool
from rpool.sql import Identifier, Literal
from support.pgbouncer import PgBouncer
from support.queries import count_sleeping_backends
from support.round_trips import RoundTripCounter
from support.wait import wait_until

PID_SQL = "select pg_backend_pid()"
SCHEME = "postgresql+rpool"


def fetch_sqlalchemy_scalar(conn, sql):
    return conn.exec_driver_sql(sql).scalar()


def checkout_and_fetch(engine, sql=PID_SQL):
    with engine.connect() as conn:
        return fetch_sqlalchemy_scalar(conn, sql)


def add_connect_listener(engine, *statements):
    """Run `statements` in a connect listener. Return the list of connections it was called for."""
    calls = []

    @event.listens_for(engine, "connect")
    def listener(connection, record):
        calls.append(connection)
        with connection.cursor() as cursor:
            for statement in statements:
                cursor.execute(statement)

    return calls


@pytest.fixture
def make_engine(database):
    created = []

    def make(create=create_engine, url=None, **options):
        engine = create(url or database.url(SCHEME), **options)
        created.append(getattr(engine, "sync_engine", engine))
        return engine

    yield make
    for engine in created:
        engine.dispose()


@pytest.fixture(params=["sync", "asyncio"])
def run_sync_and_async(request, make_engine):
    """Calls the decorated function at once, with a factory of sync or of asyncio engines."""

    def run(scenario):
        if request.param == "sync":
            return scenario(make_engine)

        def make(**options):
            return make_engine(create_async_engine, **options).sync_engine

        return asyncio.run(greenlet_spawn(scenario, make))

    return run


def test_checkouts_reuse_backend_and_cached_statement(run_sync_and_async):
    @run_sync_and_async
    def _(make):
        engine = make(pool_size=1, max_overflow=0)
        connects = add_connect_listener(engine)
        assert len({checkout_and_fetch(engine) for _ in range(10)}) == 1
        assert len(connects) == 1
        wait_until(lambda: engine.pool.checkedout() == 0 and engine.pool.stats()["borrows"] == 10)
        wait_until(lambda: checkout_and_fetch(engine) and engine.pool.stats()["cache_hits"])


def test_next_checkout_sees_no_session_state(run_sync_and_async, database, role):
    @run_sync_and_async
    def _(make):
        engine = make(pool_size=1, max_overflow=0)
        with engine.connect() as conn:
            pid, raw = fetch_sqlalchemy_scalar(conn, PID_SQL), conn.connection.cursor()
            conn.execute(text("select pg_advisory_lock(7); listen news; set work_mem = '77MB'"))
            conn.execute(text(f"set role {Identifier(role).as_string()}"))
            conn.commit()
            conn.connection.dbapi_connection.autocommit = True
        with engine.connect() as conn:
            assert fetch_sqlalchemy_scalar(conn, PID_SQL) == pid
            assert fetch_sqlalchemy_scalar(conn, "select current_user") == database.user
            assert fetch_sqlalchemy_scalar(conn, "show work_mem") != "77MB"
            assert (
                fetch_sqlalchemy_scalar(conn, "select count(*) from pg_listening_channels()") == 0
            )
            assert database.fetch_scalar("select pg_try_advisory_lock(7)")
            assert not conn.connection.dbapi_connection.autocommit
            with pytest.raises(rpool.OperationalError, match="closed"):
                raw.execute("select 1")


def test_connect_listener_settings_apply_after_reset(run_sync_and_async, database, role):
    database.run_sql(
        "create table visit (n int); create function enter() returns text language sql"
        " as $$ select set_config('app.region', 'north', false) $$"
    )
    state = (
        "select concat_ws(' ', current_setting('work_mem'), current_setting('app.region'),"
        " current_setting('lock_timeout'), current_setting('log_statement'), current_user)"
    )

    @run_sync_and_async
    def _(make):
        engine = make(url=database.url(SCHEME, init_sql="set lock_timeout = '9s' -- mine"))
        connects = add_connect_listener(
            engine,
            "insert into visit values (1)",
            "set work_mem = '13MB' -- a comment",
            "select enter()",
            "prepare mine as select 42",
            "set log_statement = ddl",
            f"set role {Identifier(role).as_string()}",
        )
        for _ in range(3):
            with ExitStack() as stack:
                for conn in [stack.enter_context(engine.connect()) for _ in range(3)]:
                    assert fetch_sqlalchemy_scalar(conn, state) == f"13MB north 9s ddl {role}"
                    assert fetch_sqlalchemy_scalar(conn, "execute mine") == 42
                    conn.execute(text("reset role; reset all; set app.region = 'south'"))
                    conn.commit()
        assert len(connects) == 3
        assert database.fetch_scalar("select count(*) from visit") == 3
        assert checkout_and_fetch(make(), "show work_mem") != "13MB"


@pytest.mark.parametrize(
    "statements",
    [
        ["set app.region = 'north'; insert into visit values (1)"],
        ["set app.region = 'north'", "select record_visit()"],
        ["select set_config('app.region', 'north', false), record_visit()"],
        ["do $$ begin set app.region = 'north'; insert into visit values (1); end $$"],
        ["select enter_region()"],
    ],
    ids=["script", "select", "set_config", "do", "function"],
)
def test_connect_listener_side_effects_are_not_replayed(run_sync_and_async, database, statements):
    database.run_sql("""
        create table visit (n int);
        create function record_visit() returns void language sql
            as $$ insert into visit values (1) $$;
        create function enter_region() returns text language sql
            as $$ select record_visit(); select set_config('app.region', 'north', false) $$
    """)

    @run_sync_and_async
    def _(make):
        engine = make()
        connects = add_connect_listener(engine, *statements)
        assert {checkout_and_fetch(engine, "show app.region") for _ in range(50)} == {"north"}
        assert len(connects) == 1

    assert database.fetch_scalar("select count(*) from visit") == 1


@pytest.mark.parametrize(
    "statement, probe",
    [
        ("select set_region('region')", "select current_setting('app.region') = 'north'"),
        ("select pg_advisory_lock_shared(7)", "select pg_advisory_unlock_shared(7)"),
        ("set work_mem = '9MB'; prepare mine as select true", "execute mine"),
    ],
    ids=["computed name", "advisory lock", "prepare in a script"],
)
def test_connect_fires_at_each_checkout_if_its_state_cannot_be_restored(
    make_engine, database, statement, probe
):
    database.run_sql(
        "create function set_region(key text) returns text language sql"
        " as $$ select set_config('app.' || key, 'north', false) $$"
    )
    engine = make_engine()
    connects = add_connect_listener(engine, statement)
    assert [checkout_and_fetch(engine, probe) for _ in range(3)] == [True] * 3
    assert len(connects) == 3


def test_connect_fires_again_if_an_advisory_lock_accompanies_listen(make_engine):
    engine = make_engine()
    connects = add_connect_listener(engine, "listen news", "select pg_advisory_lock_shared(7)")
    probe = "select pg_advisory_unlock_shared(7)"
    assert [checkout_and_fetch(engine, probe) for _ in range(3)] == [True] * 3
    assert len(connects) == 3


@pytest.mark.parametrize("value", ["", "it's", "back\\slash", "é😀\n"])
def test_values_set_in_a_function_are_restored_exactly(make_engine, database, role, value):
    database.run_sql(f"""
        create function enter(value text) returns void language plpgsql as $$ begin
            perform set_config('app.region', value, false);
            set log_statement = ddl;
            set role {Identifier(role).as_string()};
        end $$
    """)
    engine = make_engine(url=database.url(SCHEME, init_sql="set lock_timeout = '9s'"))
    connects = add_connect_listener(
        engine, "reset lock_timeout", f"select enter({Literal(value).as_string()})"
    )
    state = (
        "select array[current_setting('app.region'), current_setting('log_statement'),"
        " current_setting('lock_timeout'), current_user::text]"
    )
    assert [checkout_and_fetch(engine, state) for _ in range(3)] == [[value, "ddl", "0", role]] * 3
    assert len(connects) == 1


def test_listener_can_call_a_function_created_after_the_catalog_was_loaded(make_engine, database):
    engine = make_engine()
    wait_until(lambda: checkout_and_fetch(engine) and engine.pool.stats()["catalog_loads"])
    with engine.connect():
        database.run_sql(
            "create function enter() returns text language sql"
            " as $$ select set_config('app.region', 'north', false) $$"
        )
        connects = add_connect_listener(engine, "select enter()")
        assert [checkout_and_fetch(engine, "show app.region") for _ in range(3)] == ["north"] * 3
    assert len(connects) == 1


def test_replay_lexes_each_setting_under_the_earlier_ones(make_engine):
    engine = make_engine()
    connects = add_connect_listener(
        engine, "set standard_conforming_strings = off", r"set app.region = 'a\tb'"
    )
    assert [checkout_and_fetch(engine, "show app.region") for _ in range(3)] == ["a\tb"] * 3
    assert len(connects) == 1


def test_setting_from_a_directly_created_cursor_is_restored(make_engine):
    engine = make_engine()

    @event.listens_for(engine, "connect")
    def listener(connection, record):
        rpool.ClientCursor(connection).execute("set work_mem = '13MB'")

    for _ in range(3):
        with engine.connect() as conn:
            assert conn.exec_driver_sql("show work_mem").scalar() == "13MB"


def test_checkout_replays_settings_without_a_round_trip(make_engine, database):
    statements = ["set work_mem = '13MB'", "set app.region = 'north'", "set lock_timeout = 9"]
    with RoundTripCounter(database) as counter:
        engine = make_engine(url=counter.url(SCHEME))
        add_connect_listener(engine, *statements)

        def read_setting():
            with engine.connect() as conn:
                assert conn.exec_driver_sql("select current_setting('work_mem')").scalar() == "13MB"

        for _ in range(9):
            read_setting()
        counter.assert_count(read_setting, 1)


def test_connect_listener_attributes_persist_after_release(run_sync_and_async):
    @run_sync_and_async
    def _(make):
        engine, notices = make(isolation_level="SERIALIZABLE"), []

        @event.listens_for(engine, "connect")
        def listener(connection, record):
            connection.adapters.register_loader("point", lambda data: ("point", data))
            connection.add_notice_handler(lambda notice: notices.append(notice.message_primary))
            connection.read_only = True
            record.info["mine"] = True

        for count in (1, 2, 3):
            with engine.connect() as conn:
                assert fetch_sqlalchemy_scalar(conn, "select point(1, 2)") == ("point", b"(1,2)")
                assert fetch_sqlalchemy_scalar(conn, "show transaction_isolation") == "serializable"
                assert fetch_sqlalchemy_scalar(conn, "show transaction_read_only") == "on"
                assert conn.info["mine"]
                conn.exec_driver_sql("do $$ begin raise notice 'hello'; end $$")
                assert notices == ["hello"] * count
                conn.connection.adapters.register_loader("point", bytes)


def test_per_connection_listener_settings_persist_within_pool_limit(make_engine):
    engine, numbers = make_engine(pool_size=2, max_overflow=0, pool_timeout=0), iter(range(99))

    @event.listens_for(engine, "connect")
    def listener(connection, record):
        record.info["name"] = name = f"worker {next(numbers)}"
        connection.execute("select set_config('application_name', %s, false)", [name])

    for _ in range(3):
        with engine.connect() as first, engine.connect() as second:
            for conn in (first, second):
                assert fetch_sqlalchemy_scalar(conn, "show application_name") == conn.info["name"]
            with pytest.raises(exc.TimeoutError):
                engine.connect()


def test_info_is_reset_with_the_session(run_sync_and_async, database):
    database.run_sql(
        "create table item (id int); create schema tenant; create table tenant.item (id int)"
    )

    @run_sync_and_async
    def _(make):
        engine, lock = make(pool_size=1, max_overflow=0), threading.Lock()

        @event.listens_for(engine, "connect")
        def listener(connection, record):
            record.info.update(lock=lock, session={"history": []})

        for index in range(3):
            with engine.begin() as conn:
                assert conn.info == {"lock": lock, "session": {"history": []}}
                assert conn.connection.record_info.get("checkout_count", 0) == index
                conn.connection.record_info["checkout_count"] = index + 1
                if conn.info.get("schema") != "tenant":
                    conn.execute(text("set search_path = tenant"))
                    conn.info["schema"] = "tenant"
                    conn.info["session"]["history"].append("tenant")
                conn.execute(text("insert into item values (1)"))

    assert database.fetch_scalar("select count(*) from tenant.item") == 3


def test_connect_listener_can_fill_temp_table(make_engine):
    engine = make_engine()
    add_connect_listener(
        engine, "create temp table scratch (n int)", "insert into scratch values (5)"
    )
    assert [checkout_and_fetch(engine, "select sum(n) from scratch") for _ in range(3)] == [5, 5, 5]


def test_failed_connect_listener_leaks_no_slot(make_engine):
    engine = make_engine(pool_size=1, max_overflow=0, pool_timeout=5)
    add_connect_listener(engine, "select 1 / 0")
    for _ in range(3):
        with pytest.raises(exc.DataError):
            engine.connect()


@pytest.mark.direct
def test_connect_listener_works_behind_pgbouncer(make_engine, database):
    with PgBouncer(database, pool_mode="session") as proxy:
        engine = make_engine(url=proxy.url(SCHEME))
        add_connect_listener(engine, "set work_mem = '13MB'")
        assert [checkout_and_fetch(engine, "show work_mem") for _ in range(3)] == ["13MB"] * 3


@pytest.mark.session_mode
def test_concurrent_checkouts_stay_within_pool_limit(make_engine):
    engine = make_engine(pool_size=2, max_overflow=1)
    connects = add_connect_listener(engine, "set work_mem = '13MB'")
    start = threading.Barrier(16)

    def run_checkouts(_):
        start.wait()
        sql = "select pg_backend_pid() || current_setting('work_mem')"
        return {checkout_and_fetch(engine, sql) for _ in range(10)}

    with ThreadPoolExecutor(16) as threads:
        seen = set().union(*threads.map(run_checkouts, range(16)))
    assert len(seen) <= 3 and all(each.endswith("13MB") for each in seen)
    assert len(connects) <= 6


@pytest.mark.parametrize("in_url", [False, True])
@pytest.mark.session_mode
def test_exhausted_pool_times_out(run_sync_and_async, database, in_url):
    @run_sync_and_async
    def _(make):
        if in_url:
            engine = make(url=database.url(SCHEME, max_size=2), pool_timeout=0.05)
        else:
            engine = make(pool_size=1, max_overflow=1, pool_timeout=0, pool_pre_ping=True)
        with engine.connect(), engine.connect(), pytest.raises(exc.TimeoutError) as raised:
            engine.connect()
        assert isinstance(raised.value.__cause__, rpool.PoolTimeout)


@pytest.mark.parametrize("soft", [False, True])
def test_invalidate_retires_connection(run_sync_and_async, database, soft):
    @run_sync_and_async
    def _(make):
        engine = make(pool_size=1, max_overflow=0)
        connects = add_connect_listener(engine)
        with engine.connect() as conn:
            pid = fetch_sqlalchemy_scalar(conn, PID_SQL)
            conn.connection.invalidate(soft=True) if soft else conn.invalidate()
        wait_until(lambda: pid not in database.list_backend_pids())
        assert checkout_and_fetch(engine) == checkout_and_fetch(engine) != pid
        assert len(connects) == 2


def test_checkout_listener_can_reject_connection(make_engine):
    engine, offered = make_engine(pool_size=1, max_overflow=0), []

    @event.listens_for(engine, "checkout")
    def listener(connection, record, proxy):
        offered.append(connection.info.backend_pid)
        if len(offered) == 2:
            raise exc.DisconnectionError

    assert [checkout_and_fetch(engine) for _ in range(3)] == [offered[0], offered[2], offered[2]]
    assert offered[1] != offered[2]


def test_lost_connection_is_invalidated_and_replaced(run_sync_and_async, database):
    @run_sync_and_async
    def _(make):
        engine = make()
        checkout_and_fetch(engine)
        database.kill_backends()
        with engine.connect() as conn:
            assert fetch_sqlalchemy_scalar(conn, "select 1") == 1
            database.kill_backends()
            with pytest.raises(exc.OperationalError) as raised:
                fetch_sqlalchemy_scalar(conn, "select 1")
            assert raised.value.connection_invalidated
            conn.rollback()
            assert fetch_sqlalchemy_scalar(conn, "select 2") == 2


def test_disconnect_flagged_by_listener_clears_pool(make_engine, database):
    engine = make_engine()
    event.listen(engine, "handle_error", lambda context: setattr(context, "is_disconnect", True))
    with engine.connect() as first, engine.connect() as second:
        pids = {fetch_sqlalchemy_scalar(first, PID_SQL), fetch_sqlalchemy_scalar(second, PID_SQL)}
    with pytest.raises(exc.DataError):
        checkout_and_fetch(engine, "select 1 / 0")
    wait_until(lambda: not pids & set(database.list_backend_pids()))
    assert checkout_and_fetch(engine) not in pids


@pytest.mark.direct
def test_dispose_closes_connections(run_sync_and_async, database):
    @run_sync_and_async
    def _(make):
        engine = make()
        add_connect_listener(engine, "set work_mem = '13MB'")
        with engine.connect() as held:
            checkout_and_fetch(engine)
            engine.dispose()
            assert fetch_sqlalchemy_scalar(held, "select 1") == 1
        wait_until(lambda: not database.list_backend_pids())
        assert checkout_and_fetch(engine, "show work_mem") == "13MB"


def test_pool_recycle_limits_connection_lifetime(make_engine):
    engine = make_engine(pool_recycle=0.05)
    first = checkout_and_fetch(engine)
    wait_until(lambda: checkout_and_fetch(engine) != first)


@pytest.mark.direct
def test_do_connect_can_supply_rotating_password(make_engine, database):
    user, passwords = f"rotating_{database.dbname}", ["first"]
    database.run_sql(f"create role {user} login password 'first'")
    engine = make_engine(url=database.url(SCHEME, user=user, password=None))
    event.listen(engine, "do_connect", lambda *args: args[3].update(password=passwords[-1]))
    assert checkout_and_fetch(engine) == checkout_and_fetch(engine)
    database.run_sql(f"alter role {user} password 'second'")
    passwords.append("second")
    database.kill_backends()
    assert checkout_and_fetch(engine) == checkout_and_fetch(engine)
    assert engine.pool.stats()["borrows"] == 4


def test_do_connect_can_select_another_database(make_engine, database):
    engine, names = make_engine(), [database.dbname]
    event.listen(engine, "do_connect", lambda *args: args[3].update(dbname=names[-1]))
    with engine.connect():
        names.append("postgres")
        assert checkout_and_fetch(engine, "select current_database()") == "postgres"


def test_custom_creator_is_used(make_engine, database):
    engine = make_engine(
        url=f"{SCHEME}://", creator=lambda: rpool.connect(database.dsn(max_size=1))
    )
    add_connect_listener(engine, "set work_mem = '13MB'")
    assert [checkout_and_fetch(engine, "show work_mem") for _ in range(2)] == ["13MB"] * 2
    assert checkout_and_fetch(engine) == checkout_and_fetch(engine)


@pytest.mark.parametrize("options", [{"poolclass": NullPool}, {"poolclass": QueuePool}])
def test_other_pool_class_applies_its_own_limit(make_engine, options):
    if options["poolclass"] is QueuePool:
        options = options | {"pool_size": 25, "pool_pre_ping": True}
    engine = make_engine(**options)
    checkout_and_fetch(engine)
    with ExitStack() as stack:
        assert (
            len(
                {
                    fetch_sqlalchemy_scalar(stack.enter_context(engine.connect()), PID_SQL)
                    for _ in range(22)
                }
            )
            == 22
        )


def test_garbage_collected_connection_is_released(make_engine):
    engine = make_engine(pool_size=1, max_overflow=0, pool_timeout=10)
    pid = fetch_sqlalchemy_scalar(engine.connect(), PID_SQL)
    gc.collect()
    assert checkout_and_fetch(engine) == pid


def test_forked_child_uses_own_connections(make_engine, run_in_child):
    engine = make_engine()
    add_connect_listener(engine, "set work_mem = '13MB'")
    with engine.connect() as held:
        pid = fetch_sqlalchemy_scalar(held, PID_SQL)
        checkout_and_fetch(engine)

        @run_in_child
        def _():
            assert checkout_and_fetch(engine) != pid
            assert checkout_and_fetch(engine, "show work_mem") == "13MB"
            engine.dispose()

        assert fetch_sqlalchemy_scalar(held, PID_SQL) == pid
    assert checkout_and_fetch(engine, "select 1") == 1


def test_tasks_and_event_loops_share_engine(make_engine):
    engine = make_engine(create_async_engine, pool_size=2, max_overflow=0)

    async def fetch_pid():
        async with engine.connect() as conn:
            return (await conn.execute(text(PID_SQL))).scalar()

    async def fetch_pids():
        return await asyncio.gather(*(fetch_pid() for _ in range(30)))

    assert len({*asyncio.run(fetch_pids()), *asyncio.run(fetch_pids())}) <= 2


def test_task_cancellation_cancels_query_and_frees_slot(make_engine, database):
    engine = make_engine(create_async_engine, pool_size=1, max_overflow=0)

    async def run(sql):
        async with engine.connect() as conn:
            return await conn.scalar(text(sql))

    async def main():
        tasks = [asyncio.create_task(run("select pg_sleep(600)")) for _ in range(2)]
        await asyncio.to_thread(wait_until, lambda: count_sleeping_backends(database))
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        assert all(task.cancelled() for task in tasks)
        assert await run("select 1") == 1

    asyncio.run(main())
    wait_until(lambda: not count_sleeping_backends(database))
