"""Object pools: callbacks that fail, hang or are interrupted."""

import asyncio
import logging
import random
import signal
import threading

import pytest

import rpool
from support.concurrency import run_in_thread, send_signal_when
from support.wait import wait_for_stats, wait_until

from .recorder import (
    CALLBACKS,
    Recorder,
    borrow_number,
    raise_error,
    raise_keyboard_interrupt,
)

pytestmark = pytest.mark.direct


def test_exception_of_create_reaches_the_borrower(pool, recorder):
    recorder.overrides["create"] = raise_error
    with pytest.raises(OSError, match="broken") as raised:
        pool.borrow()
    assert raised.traceback[-1].name == "raise_error"
    assert borrow_number(pool) == 1


@pytest.mark.parametrize(
    ("name", "override", "reason", "message"),
    [
        ("check", lambda: False, "lost", "check failed: it returned a false value"),
        ("check", lambda: None, "lost", "check failed: it returned None"),
        ("check", raise_error, "lost", "check failed: it raised OSError: broken"),
        ("reset", raise_error, "reset_failed", "reset failed: it raised OSError: broken"),
    ],
)
def test_failed_callback_retires_the_object(
    pool, recorder, caplog, name, override, reason, message
):
    caplog.set_level(logging.INFO, "rpool")
    recorder.overrides |= {name: override, "close": raise_error}
    assert [borrow_number(pool) for _ in range(3)] == [1, 2, 2]
    assert pool.stats()[f"retired_{reason}"] == 1
    wait_until(lambda: message in caplog.text and "close failed" in caplog.text)


def test_false_result_of_reset_keeps_the_object(pool, recorder):
    recorder.overrides["reset"] = lambda: False
    assert [borrow_number(pool), borrow_number(pool)] == [1, 1]


@pytest.mark.parametrize("name", ["check", "reset", "block"])
def test_keyboard_interrupt_propagates_and_retires_the_object(pool, recorder, name):
    borrow_number(pool)
    recorder.overrides[name] = lambda: threading.Event().wait(60)
    with (
        pytest.raises(KeyboardInterrupt),
        send_signal_when(recorder.entered.is_set, raise_keyboard_interrupt),
        pool.borrow(),
    ):
        recorder.run_override("block")
    assert borrow_number(pool) == 2
    assert pool.stats()["retired_cancelled"] == 1


def test_interrupted_borrower_leaves_its_new_object_in_the_pool(pool, recorder):
    may_return = threading.Event()
    recorder.overrides["create"] = may_return.wait
    with (
        pytest.raises(KeyboardInterrupt),
        send_signal_when(recorder.entered.is_set, raise_keyboard_interrupt),
    ):
        pool.borrow()
    may_return.set()
    wait_for_stats(pool, idle=1, waiting=0)


@pytest.mark.parametrize("name", CALLBACKS)
def test_hung_callback_blocks_no_other_slot_and_returns_its_own(recorder, name):
    may_return = threading.Event()
    with recorder.create_pool(max_size=2) as pool:
        if name != "create":
            borrow_number(pool)
        recorder.overrides[name] = may_return.wait
        caller = run_in_thread(pool.clear if name == "close" else lambda: borrow_number(pool))
        assert recorder.entered.wait(30)
        assert borrow_number(pool)
        may_return.set()
        caller.result()
        with pool.borrow(), pool.borrow():
            assert pool.stats()["size"] == 2
    recorder.assert_all_closed_once()


def test_hung_create_and_close_are_abandoned_after_the_callback_timeout():
    may_return, recorders = threading.Event(), [Recorder(), Recorder()]
    recorders[0].overrides["create"] = may_return.wait
    recorders[1].overrides |= {"reset": raise_error, "close": may_return.wait}
    pools = [recorder.create_pool(max_size=1, borrow_timeout=0.05) for recorder in recorders]
    with pytest.raises(rpool.PoolTimeout, match="1 opening"):
        pools[0].borrow()
    borrow_number(pools[1], 30)
    assert [borrow_number(pool, 30) for pool in pools] == [1, 2]
    may_return.set()
    wait_until(lambda: recorders[0].closed == [2])
    for pool, recorder in zip(pools, recorders, strict=True):
        pool.close()
        recorder.assert_all_closed_once()


def test_callbacks_can_use_the_pool_and_run_on_python_threads():
    calls = {}

    def build_callback(name):
        def record_call(*_):
            blocked_signals = signal.pthread_sigmask(signal.SIG_BLOCK, [])
            calls[name] = (threading.current_thread().name, blocked_signals)
            return pool.stats()

        return record_call

    pool = rpool.ObjectPool(**{name: build_callback(name) for name in CALLBACKS})
    for _ in range(2):
        pool.release(pool.borrow())
    pool.clear()
    worker, borrower = ("rpool-objects", set()), (threading.current_thread().name, set())
    assert calls == {"create": worker, "check": borrower, "reset": borrower, "close": worker}


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("name", ["create", "check", "reset"])
def test_blocking_pool_refuses_a_coroutine_result(name):
    with rpool.ObjectPool(**{"create": object, name: lambda *_: asyncio.sleep(0)}) as pool:
        with pytest.raises(TypeError, match="use AsyncObjectPool"):
            for _ in range(2):
                pool.release(pool.borrow())


def test_random_failures_lose_no_slot_and_share_no_object():
    created, closed, in_use = [], [], set()

    def fail_randomly(_=None):
        return random.random() > 0.05 or raise_error()

    def create():
        fail_randomly()
        created.append(resource := object())
        return resource

    def close(resource):
        closed.append(resource)
        fail_randomly()

    def borrow_repeatedly():
        for _ in range(150):
            try:
                with pool.borrow(random.choice([0, 0.001, 30])) as resource:
                    assert resource not in in_use and resource not in closed
                    in_use.add(resource)
                    threading.Event().wait(0.0001)
                    assert len(in_use) <= 3
                    in_use.remove(resource)
            except (OSError, rpool.PoolTimeout):
                pass

    callbacks = {"check": fail_randomly, "reset": fail_randomly, "close": close}
    with rpool.ObjectPool(create, max_size=3, **callbacks) as pool:
        for thread in [run_in_thread(borrow_repeatedly) for _ in range(8)]:
            thread.result()
        wait_for_stats(pool, borrowed=0, waiting=0, opening=0, closing=0)
    assert sorted(map(id, closed)) == sorted(map(id, created))
