"""Pools of any object. Borrowing and releasing are native."""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from ._object_worker import BlockingWorker, Worker
from ._pool_factory import format_options
from ._rpool import BaseObjectPool

if TYPE_CHECKING:
    from typing_extensions import Self

    from ._object_worker_asyncio import AsyncioWorker
    from ._rpool import Lease, ObjectTaskReceiver
    from ._typing import Awaited

T = TypeVar("T")

if TYPE_CHECKING:

    class AsyncBorrow(Coroutine[Any, Any, Lease[T]]):
        """`await` gives the lease, and `async with` the object."""

        async def __aenter__(self) -> T: ...
        async def __aexit__(self, *details: object) -> None: ...


class ObjectPoolCommon(BaseObjectPool, Generic[T]):
    name: str
    _is_async: bool
    _worker: Worker | None = None

    def __init__(
        self,
        create: Callable[[], T],
        *,
        reset: Callable[[T], object] | None = None,
        check: Callable[[T], object] | None = None,
        close: Callable[[T], object] | None = None,
        name: str = "objects",
        **options: Any,
    ) -> None:
        # Imported here, as it is slow to import and most programs have no object pool.
        from inspect import iscoroutinefunction

        callbacks = {"create": create, "reset": reset, "check": check, "close": close}
        for parameter, function in callbacks.items():
            if not callable(function) and (function is not None or parameter == "create"):
                raise TypeError(f"{parameter} must be callable, not {type(function).__name__}")
            if iscoroutinefunction(function) and not self._is_async:
                raise TypeError(f"{parameter} is a coroutine function: use AsyncObjectPool")
        # An empty value selects the default, and still has its name checked.
        options = {key: "" if value is None else value for key, value in options.items()}
        min_size = self._open(name, format_options(options), check, reset, self._is_async)
        self.name = name
        self._create_function: Callable[[], Any] = create
        self._close_function = close
        if min_size and self._can_start_worker():
            self._ensure_worker()

    def _can_start_worker(self) -> bool:
        return True

    def __repr__(self) -> str:
        state = "[closed]" if self.closed else repr(self.name)
        return f"<rpool.{type(self).__name__} {state} at {id(self):#x}>"


class ObjectPool(ObjectPoolCommon[T]):
    """A pool of the objects that `create` returns.

    `check` runs before an object is reused, and a false result or an exception retires it. `reset`
    runs on release, and an exception retires it. `close` runs once for each retired object. `name`
    labels the metrics. `options` are those of `Pool` that apply to any object, such as `max_size`.
    """

    _is_async = False

    if TYPE_CHECKING:

        def borrow(self, timeout: float | None = None) -> Lease[T]: ...
        def release(self, borrowed: T | Lease[T], /) -> None: ...

    def clear(self) -> None:
        """Retire the pool's objects, borrowed ones as they are released."""
        self._retire_objects(False)

    def close(self) -> None:
        """Clear the pool, and refuse further borrows."""
        # No thread runs during finalization. The exit handler has closed the idle objects.
        if not sys.is_finalizing():
            self._retire_objects(True)

    def _start_worker(self, receiver: ObjectTaskReceiver) -> None:
        self._worker = worker = BlockingWorker(self, receiver)
        worker.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()


class AsyncObjectPool(ObjectPoolCommon[T]):
    """`ObjectPool`, for one asyncio loop at a time. Its callbacks may return awaitables."""

    _is_async = True
    _worker: AsyncioWorker | None = None

    if TYPE_CHECKING:

        @overload
        def __init__(
            self,
            create: Callable[[], Awaitable[T]],
            *,
            reset: Callable[[T], object] | None = None,
            check: Callable[[T], object] | None = None,
            close: Callable[[T], object] | None = None,
            name: str = "objects",
            **options: Any,
        ) -> None: ...
        @overload
        def __init__(
            self,
            create: Callable[[], T],
            *,
            reset: Callable[[T], object] | None = None,
            check: Callable[[T], object] | None = None,
            close: Callable[[T], object] | None = None,
            name: str = "objects",
            **options: Any,
        ) -> None: ...
        def __init__(self, create: Callable[[], Any], **options: Any) -> None: ...
        def borrow(self, timeout: float | None = None) -> AsyncBorrow[T]: ...
        def release(self, borrowed: T | Lease[T], /) -> Awaited[None]: ...

    async def clear(self) -> None:
        """Retire the pool's objects, borrowed ones as they are released."""
        await self._retire_objects(False)

    async def close(self) -> None:
        """Clear the pool, and refuse further borrows."""
        is_empty = await self._retire_objects(True)
        if is_empty and self._worker is not None:
            await self._worker.join()

    def _can_start_worker(self) -> bool:
        import asyncio

        return asyncio._get_running_loop() is not None

    def _start_worker(self, receiver: ObjectTaskReceiver) -> None:
        from ._object_worker_asyncio import AsyncioWorker

        self._worker = worker = AsyncioWorker(self, receiver)
        worker.start()

    async def __aenter__(self) -> Self:
        self._ensure_worker()
        return self

    async def __aexit__(self, *details: object) -> None:
        await self.close()
