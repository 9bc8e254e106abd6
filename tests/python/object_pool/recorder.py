"""Objects and callbacks that record what a pool does with them."""

import asyncio
import threading

import rpool

CALLBACKS = ["create", "check", "reset", "close"]


class Resource:
    def __init__(self, number):
        self.number = number


class Recorder:
    """Callbacks that record their calls. `overrides[name]` runs in the next call of that name."""

    def __init__(self):
        self.created, self.closed, self.overrides = [], [], {}
        self.entered = threading.Event()

    def run_override(self, name):
        if override := self.overrides.pop(name, None):
            self.entered.set()
            return override()
        return True

    def create(self):
        self.run_override("create")
        return self.create_resource()

    def create_resource(self):
        self.created.append(number := len(self.created) + 1)
        return Resource(number)

    def check(self, _):
        return self.run_override("check")

    def reset(self, _):
        return self.run_override("reset")

    def close(self, resource):
        self.closed.append(resource.number)
        return self.run_override("close")

    def create_pool(self, pool_class=rpool.ObjectPool, **options):
        return pool_class(**{name: getattr(self, name) for name in CALLBACKS}, **options)

    def assert_all_closed_once(self):
        assert sorted(self.closed) == self.created


class AsyncRecorder(Recorder):
    async def run_override(self, name):
        await asyncio.sleep(0)
        result = super().run_override(name)
        return await result if asyncio.iscoroutine(result) else result

    async def create(self):
        await self.run_override("create")
        return self.create_resource()

    def create_pool(self, **options):
        return super().create_pool(rpool.AsyncObjectPool, **options)


def raise_error():
    raise OSError("broken")


def raise_keyboard_interrupt(*_):
    raise KeyboardInterrupt


def borrow_number(pool, timeout=None):
    with pool.borrow(timeout) as resource:
        return resource.number


async def borrow_number_async(pool, timeout=None):
    async with pool.borrow(timeout) as resource:
        assert type(resource) is Resource
        return resource.number
