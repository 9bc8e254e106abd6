"""Object pools: borrowing, releasing, clearing and leaks."""

import gc
import sys
import threading
import weakref

import pytest

import rpool
from support.wait import wait_until

from .recorder import Resource, borrow_number, raise_error

pytestmark = pytest.mark.direct


def test_block_gives_the_object_and_releases_it_after_an_exception(pool):
    with pytest.raises(OSError, match="broken"), pool.borrow() as first:
        raise_error()
    with pool.borrow() as second:
        assert type(second) is Resource and second is first
    assert [pool.stats()[name] for name in ("borrows", "resets", "opened")] == [2, 2, 1]


def test_release_takes_the_lease_or_the_object_once(pool):
    lease = pool.borrow()
    resource = lease.object
    assert lease.number == 1
    pool.release(lease)
    for released in (lease, resource):
        with pytest.raises(rpool.ProgrammingError, match="already released"):
            pool.release(released)
    with pytest.raises(rpool.ProgrammingError, match="was released"):
        lease.__enter__()
    with pool.borrow() as same_resource:
        with pytest.raises(rpool.ProgrammingError, match="already released"):
            pool.release(lease)
        pool.release(same_resource)
    resource = pool.borrow().object
    pool.release(resource)
    assert (resource.number, pool.stats()["resets"]) == (1, 3)


def test_release_of_a_foreign_object_raises(pool):
    with rpool.ObjectPool(object) as other, pool.borrow():
        lease = other.borrow()
        for foreign in (lease, lease.object, None):
            with pytest.raises(rpool.ProgrammingError, match="not borrowed from this pool"):
                pool.release(foreign)
        assert pool.stats()["borrowed"] == other.stats()["borrowed"] == 1
        other.release(lease)


def test_borrow_and_release_run_no_python_frame():
    def record_call(frame, event, _):
        if event == "call":
            called.append(frame.f_code.co_name)

    called = []
    with rpool.ObjectPool(object, check=id, reset=id) as pool:
        pool.release(pool.borrow())
        sys.setprofile(record_call)
        with pool.borrow():
            pass
        sys.setprofile(None)
    assert called == []


def test_clear_and_close_retire_borrowed_objects_on_release(recorder):
    pool = recorder.create_pool()
    with pool.borrow():
        borrow_number(pool)
        pool.clear()
        assert recorder.closed == [2]
    with pool.borrow():
        pool.close()
        pool.close()
        assert recorder.closed == [2, 1]
        with pytest.raises(rpool.PoolClosed):
            pool.borrow()
    wait_until(lambda: recorder.closed == [2, 1, 3])


def test_leaked_object_is_reclaimed_once_it_is_unreferenced(pool, recorder):
    with pytest.warns(ResourceWarning, match=f"borrowed at {__file__}"):
        pool.borrow()
    resource = pool.borrow().object
    with pytest.raises(rpool.PoolTimeout):
        pool.borrow(0.01)
    assert (resource.number, recorder.closed) == (2, [1])
    del resource
    with pytest.warns(ResourceWarning):
        assert borrow_number(pool) == 3
    assert pool.stats()["reclaimed_leaks"] == 2


def test_unreferenced_pool_closes_its_objects_and_ends_its_thread(recorder):
    class Service:
        def __init__(self):
            self.pool = rpool.ObjectPool(self.create, check=self.check, close=recorder.close)

        def create(self):
            return recorder.create()

        def check(self, _):
            return True

    other_threads, service = set(threading.enumerate()), Service()
    borrow_number(service.pool)
    reference = weakref.ref(service)
    del service
    wait_until(lambda: gc.collect() is not None and reference() is None)
    wait_until(lambda: set(threading.enumerate()) <= other_threads)
    assert recorder.closed == [1]
