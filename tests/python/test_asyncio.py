import asyncio
import contextvars
import gc
import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import rpool
from rpool import errors
from rpool.rows import dict_row
from support.queries import count_sleeping_backends, fetch_item_ids, fetch_scalar_async
from support.wait import wait_for_stats, wait_until


async def test_concurrent_tasks_get_their_own_results(shared_database, loop_module):
    request = contextvars.ContextVar("request")

    async def run_query(number):
        request.set(number)
        async with pool.borrow() as conn:
            return await fetch_scalar_async(conn, "select %s", [number]), request.get()

    async with rpool.AsyncPool(shared_database.dsn(), max_size=5) as pool:
        assert await asyncio.gather(*map(run_query, range(500))) == [(n, n) for n in range(500)]


async def test_tasks_sharing_connection_are_serialized(async_pool, loop_module):
    async with async_pool.borrow() as conn:
        cursors = await asyncio.gather(*(conn.execute("select %s", [n]) for n in range(200)))
    assert [await cursor.fetchone() for cursor in cursors] == [(n,) for n in range(200)]


async def test_context_manager_commits_or_rolls_back(item_database):
    async with rpool.AsyncPool(item_database.dsn()) as pool:
        async with pool.borrow() as conn:
            await conn.execute("insert into item values (1)")
            with pytest.raises(errors.UniqueViolation):
                async with conn.transaction():
                    await conn.execute("insert into item values (2), (1)")
        with pytest.raises(ZeroDivisionError):
            async with pool.borrow() as conn:
                await conn.execute("insert into item values (3)")
                raise ZeroDivisionError
        conn = await pool.borrow()
        await conn.execute("insert into item values (4)")
        async with pool.resume(await pool.park(conn)) as conn:
            await conn.execute("insert into item values (5)")
        async with await rpool.AsyncConnection.connect(item_database.dsn()) as conn:
            await conn.tpc_begin("async")
            await conn.execute("insert into item values (6)")
            await conn.tpc_prepare()
            await conn.tpc_commit()
    assert fetch_item_ids(item_database) == [1, 4, 5, 6]


async def test_executemany_copy_stream_and_named_cursors_work(async_pool, loop_module):
    rows = [(n, str(n)) for n in range(10_000)]
    conn = await async_pool.borrow()
    async with conn.cursor() as cursor:
        await cursor.executemany("insert into item values (%s, %s)", rows[:100])
        async with cursor.copy("copy item from stdin") as copy:
            for row in rows[100:]:
                await copy.write_row(row)
        assert [row async for row in await cursor.execute("table item")] == rows
        assert [row async for row in cursor.stream("table item")] == rows
        async with cursor.copy("copy item to stdout") as copy:
            copy.set_types(["int4", "text"])
            assert [row async for row in copy.rows()] == rows
    async with conn.cursor("named", row_factory=dict_row) as cursor:
        await cursor.execute("select id from item where id > %s", [0])
        assert await cursor.fetchmany(2) == [{"id": 1}, {"id": 2}]
        assert len([row async for row in cursor]) == 9997
    assert await fetch_scalar_async(conn, "select '{ok}'::mood[]") == ["ok"]
    assert (await rpool.types.TypeInfo.fetch(conn, "mood")).name == "mood"
    async for _ in conn.cursor().stream("select generate_series(1, 1e12)"):
        break
    await conn.rollback()
    assert await fetch_scalar_async(conn, "select count(*) from item") == 0
    await async_pool.release(conn)


async def test_notification_wakes_waiting_task(async_pool, loop_module):
    async with async_pool.borrow(autocommit=True) as listener, async_pool.borrow() as sender:
        await listener.execute("listen news")
        assert [notify async for notify in listener.notifies(timeout=0.01)] == []
        next_notification = asyncio.ensure_future(anext(listener.notifies()))
        await sender.execute("notify news, 'hello'")
        await sender.commit()
        assert (await next_notification).payload == "hello"

        waiting = asyncio.ensure_future(anext(listener.notifies()))
        await asyncio.sleep(0)
        await listener.close()
        with pytest.raises(rpool.OperationalError, match="closed"):
            await waiting


@pytest.mark.session_mode
async def test_borrow_timeouts_fire_in_deadline_order(database, loop_module):
    async def borrow_until_timeout(timeout):
        with pytest.raises(rpool.PoolTimeout):
            await pool.borrow(timeout)
        order.append(timeout)

    order = []
    async with rpool.AsyncPool(database.dsn(), max_size=1) as pool, pool.borrow():
        long_waiter = asyncio.ensure_future(pool.borrow(600))
        await asyncio.gather(borrow_until_timeout(0.6), borrow_until_timeout(0.01))
        assert order == [0.01, 0.6] and not long_waiter.done()
        long_waiter.cancel()


async def test_timeout_cancels_query_and_keeps_connection_usable(database, loop_module):
    async with await rpool.AsyncConnection.connect(database.dsn(), autocommit=True) as conn:
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(conn.execute("select 'stale', pg_sleep(600)"), 0.05)
        assert await fetch_scalar_async(conn, "select 'fresh'") == "fresh"
        assert not count_sleeping_backends(database)


async def test_unbounded_result_does_not_starve_event_loop(async_pool, loop_module):
    async with async_pool.borrow(autocommit=True) as conn:
        unbounded_query = asyncio.create_task(conn.execute("select generate_series(1, 1e12)"))
        await asyncio.sleep(0.05)
        unbounded_query.cancel("enough")
        with pytest.raises(asyncio.CancelledError):
            await unbounded_query
        assert await fetch_scalar_async(conn, "select 1") == 1


async def test_cancelled_rollback_commits_nothing(item_database):
    async def run_query():
        async with conn.transaction():
            await conn.execute("insert into item values (1)")
            await conn.execute("select pg_sleep(600)")

    async with await rpool.AsyncConnection.connect(item_database.dsn()) as conn:
        await conn.execute("select 1")
        task = asyncio.create_task(run_query())
        await asyncio.to_thread(wait_until, lambda: count_sleeping_backends(item_database))
        while task.cancel():
            await asyncio.sleep(0)
    assert fetch_item_ids(item_database) == []


def test_pool_is_shared_by_event_loops_and_threads(shared_database):
    async def run_query(number):
        async with pool.borrow() as conn:
            return await fetch_scalar_async(conn, "select %s", [number])

    async def run_queries(start):
        return await asyncio.gather(*map(run_query, range(start, start + 100)))

    def run_batch(start):
        if start % 300:
            return __import__("uvloop" if start % 200 else "asyncio").run(run_queries(start))
        with rpool.connect(shared_database.dsn(), max_size=2) as conn:
            return [conn.execute("select %s", [n]).fetchone()[0] for n in range(start, start + 100)]

    pool = rpool.AsyncPool(shared_database.dsn(), max_size=2)
    with ThreadPoolExecutor(4) as threads:
        results = [n for batch in threads.map(run_batch, range(0, 900, 100)) for n in batch]
    assert results == list(range(900))


def test_closed_event_loop_leaks_no_descriptor(async_pool, loop_module):
    async def run_query():
        async with async_pool.borrow() as conn:
            await conn.execute("select 1")

    def count_timer_descriptors():
        gc.collect()
        links = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
        return sum("timerfd" in os.path.realpath(link) for link in links)

    before = count_timer_descriptors()
    for _ in range(5):
        loop_module.run(run_query())
    assert count_timer_descriptors() == before


def test_task_pending_in_closed_loop_releases_connection(database):
    async def run_query():
        async with pool.borrow() as conn:
            await conn.execute("select pg_sleep(600)")

    pool, loop = rpool.AsyncPool(database.dsn()), asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    loop.create_task(run_query())
    loop.run_until_complete(
        asyncio.to_thread(wait_until, lambda: count_sleeping_backends(database))
    )
    loop.close()
    gc.collect()
    wait_for_stats(pool, borrowed=0)
    wait_until(lambda: not count_sleeping_backends(database))


async def test_query_runs_on_event_loop_thread(async_pool):
    async with async_pool.borrow() as conn:
        threads = set()
        conn.adapters.register_loader("int4", lambda _: threads.add(threading.current_thread()))
        await conn.execute("select 1")
    assert threads == {threading.current_thread()}


async def test_stop_iteration_from_converter_raises_runtime_error(async_pool):
    async with async_pool.borrow() as conn:
        conn.adapters.register_converter(set, lambda items: next(iter(items)))
        with pytest.raises(RuntimeError, match="StopIteration"):
            await conn.execute("select %s", [set()])


async def test_mixing_sync_and_async_raises_descriptive_error(shared_database, async_pool):
    async with async_pool.borrow() as conn:
        with pytest.warns(RuntimeWarning, match="never awaited"):
            conn.commit()
        with pytest.raises(TypeError, match="use 'async with'"), conn:
            pass
        with pytest.raises(TypeError, match="use 'async for'"):
            iter(conn.cursor())
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            failing = conn.execute("select %s", [])
        with pytest.raises(rpool.ProgrammingError):
            await failing
    with (
        rpool.connect(shared_database.dsn()) as conn,
        pytest.raises(TypeError, match="a plain 'with'"),
    ):
        async with conn:
            pass
