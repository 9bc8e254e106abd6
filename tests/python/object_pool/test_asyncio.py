"""Object pools: `AsyncObjectPool`."""

import asyncio
import contextvars

import pytest

import rpool
from support.wait import wait_until

from .recorder import (
    CALLBACKS,
    AsyncRecorder,
    borrow_number_async,
)

pytestmark = pytest.mark.direct


async def test_async_pool_takes_plain_functions_and_releases_once(recorder, loop_module):
    async with recorder.create_pool(rpool.AsyncObjectPool) as pool:
        lease = await pool.borrow()
        await pool.release(lease.object)
        with pytest.raises(rpool.ProgrammingError, match="already released"):
            await pool.release(lease)
        async with await pool.borrow() as resource:
            assert resource.number == await borrow_number_async(pool) - 1
        lease = await pool.borrow()
        with pytest.raises(TypeError, match="async with"), lease:
            pass
        await pool.release(lease)
    recorder.assert_all_closed_once()
    assert asyncio.all_tasks() == {asyncio.current_task()}


@pytest.mark.parametrize("name", CALLBACKS)
@pytest.mark.parametrize("error", [OSError, asyncio.CancelledError])
async def test_coroutine_callback_that_raises_loses_no_slot(name, error):
    async def raise_given_error():
        raise error

    recorder = AsyncRecorder()
    recorder.overrides[name] = raise_given_error
    async with recorder.create_pool(max_size=1) as pool:
        if (name, error) == ("create", OSError):
            with pytest.raises(OSError):
                await pool.borrow()
        numbers = [await borrow_number_async(pool) for _ in range(2)]
        assert numbers == ([1, 2] if name in ("check", "reset") else [1, 1])
        await pool.clear()
        assert await borrow_number_async(pool) == numbers[-1] + 1
    recorder.assert_all_closed_once()


@pytest.mark.parametrize("name", ["check", "reset", "block"])
async def test_cancelled_borrower_cancels_its_callback_and_retires_the_object(name, loop_module):
    async def borrow():
        async with pool.borrow():
            await recorder.run_override("block")

    recorder = AsyncRecorder()
    async with recorder.create_pool(max_size=1) as pool:
        await borrow()
        recorder.overrides[name] = asyncio.Event().wait
        borrower = asyncio.create_task(borrow())
        await asyncio.to_thread(recorder.entered.wait, 30)
        borrower.cancel()
        with pytest.raises(asyncio.CancelledError):
            await borrower
        assert await borrow_number_async(pool) == 2
    recorder.assert_all_closed_once()
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_hung_coroutine_callbacks_are_cancelled_after_the_callback_timeout():
    async def run_with_hung_callback(name):
        recorder = AsyncRecorder()
        recorder.overrides[name] = asyncio.Event().wait
        async with recorder.create_pool(max_size=1, borrow_timeout=0.05) as pool:
            for _ in range(2):
                await borrow_number_async(pool, 30)
            await pool.clear()
            assert await borrow_number_async(pool, 30) == len(recorder.created)
        assert recorder.entered.is_set()
        recorder.assert_all_closed_once()

    await asyncio.gather(*map(run_with_hung_callback, CALLBACKS))
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_async_maintenance_runs_on_the_loop_without_the_creators_context():
    async def create():
        calls.append((asyncio.get_running_loop(), tenant.get(None)))

    calls, tenant = [], contextvars.ContextVar("tenant")
    tenant.set("first")
    pool = rpool.AsyncObjectPool(create, min_size=1, max_lifetime=0.05)
    await asyncio.to_thread(wait_until, lambda: len(calls) >= 3)
    await pool.close()
    assert set(calls) == {(asyncio.get_running_loop(), None)}


def test_end_of_a_loop_closes_the_objects_and_the_next_loop_gets_new_ones(loop_module):
    async def hold_object():
        async with pool.borrow():
            await asyncio.Event().wait()

    async def main():
        holders.append(asyncio.create_task(hold_object()))
        await asyncio.sleep(0)
        return await borrow_number_async(pool)

    recorder, holders = AsyncRecorder(), []
    pool = recorder.create_pool()
    for expected_numbers in [(1, 2), (3, 4)]:
        assert loop_module.run(main()) in expected_numbers
        recorder.assert_all_closed_once()


async def test_borrow_from_a_second_open_loop_is_refused():
    async with AsyncRecorder().create_pool() as pool:
        with pytest.raises(rpool.ProgrammingError, match="another event loop"):
            await asyncio.to_thread(asyncio.run, borrow_number_async(pool))
        assert await borrow_number_async(pool) == 1
