"""The module `psycopg_pool`, after `replace_psycopg()`."""

from __future__ import annotations

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Generic, TypeAlias

from ._connection import AsyncConnection, Connection
from ._generators import run, run_async
from ._psycopg_pool_base import CT, NullPoolCommon, PoolCommon
from .errors import Error, PoolClosed, PoolTimeout, TooManyRequests

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = [
    "AsyncConnectionPool",
    "AsyncNullConnectionPool",
    "ConnectionPool",
    "NullConnectionPool",
    "PoolClosed",
    "PoolTimeout",
    "TooManyRequests",
]

# The release whose interface this module has.
__version__ = "3.3.0"
__path__: list[str] = []

# From `psycopg_pool.abc`.
ConnectionCB: TypeAlias = Callable[[CT], None]
AsyncConnectionCB: TypeAlias = Callable[[CT], Awaitable[None]]


class ConnectionPool(PoolCommon[CT]):
    """psycopg_pool's `ConnectionPool`. Each connection starts with a reset session."""

    _default_class = Connection

    def _sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def _resolve(self, result: Any) -> Any:
        return result

    def open(self, wait: bool = False, timeout: float = 30.0) -> None:
        self._open()
        if wait:
            self.wait(timeout)

    def wait(self, timeout: float = 30.0) -> None:
        """Wait until `min_size` connections are open. On a timeout, the pool is closed."""
        run(self._wait(timeout))

    def close(self, timeout: float = 5.0) -> None:
        self._close()

    def connection(self, timeout: float | None = None) -> _Checkout[CT]:
        """A block that borrows, commits or rolls back, and releases."""
        return _Checkout(self, timeout)

    def getconn(self, timeout: float | None = None) -> CT:
        timeout = self.timeout if timeout is None else max(timeout, 0)
        start_time, handle = self._start_request(), self._handle
        connection: CT
        try:
            if self._needs_steps or handle is None:
                connection = run(self._acquire(start_time + timeout, timeout))
            else:
                try:
                    connection = handle.borrow(timeout)
                    self._reject_if_closed(connection)
                except Error as error:
                    connection = run(self._acquire(start_time + timeout, timeout, error))
        except BaseException:
            self._fail_request(start_time)
            raise
        self._finish_request(connection, start_time)
        return connection

    def putconn(self, conn: CT) -> None:
        if self._start_return(conn):
            conn._release()
        else:
            run(self._clean_and_release(conn))

    def resize(self, min_size: int, max_size: int | None = None) -> None:
        self._resize(min_size, max_size)

    def drain(self) -> None:
        """Retire the pool's connections, borrowed ones as they return."""
        run(self._drain())

    def check(self) -> None:
        """Test the idle connections, and replace those that are broken."""
        run(self._check_idle_connections())

    @staticmethod
    def check_connection(conn: Connection[Any]) -> None:
        """Raise if the server does not respond. It can be passed as `check`."""
        conn._run_command("")

    def __enter__(self) -> Self:
        self._open()
        return self

    def __exit__(self, *details: object) -> None:
        self.close()


class AsyncConnectionPool(PoolCommon[CT]):
    """`ConnectionPool`, for asyncio."""

    _default_class = AsyncConnection

    async def _sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def _resolve(self, result: Any) -> Any:
        return await result if inspect.isawaitable(result) else result

    async def open(self, wait: bool = False, timeout: float = 30.0) -> None:
        self._open()
        if wait:
            await self.wait(timeout)

    async def wait(self, timeout: float = 30.0) -> None:
        await run_async(self._wait(timeout))

    async def close(self, timeout: float = 5.0) -> None:
        self._close()

    def connection(self, timeout: float | None = None) -> _AsyncCheckout[CT]:
        return _AsyncCheckout(self, timeout)

    async def getconn(self, timeout: float | None = None) -> CT:
        timeout = self.timeout if timeout is None else max(timeout, 0)
        start_time, handle = self._start_request(), self._handle
        connection: CT
        try:
            if self._needs_steps or handle is None:
                connection = await run_async(self._acquire(start_time + timeout, timeout))
            else:
                try:
                    connection = await handle.borrow(timeout)
                    self._reject_if_closed(connection)
                except Error as error:
                    connection = await run_async(
                        self._acquire(start_time + timeout, timeout, error)
                    )
        except BaseException:
            self._fail_request(start_time)
            raise
        self._finish_request(connection, start_time)
        return connection

    async def putconn(self, conn: CT) -> None:
        if self._start_return(conn):
            conn._release()
        else:
            await run_async(self._clean_and_release(conn))

    async def resize(self, min_size: int, max_size: int | None = None) -> None:
        self._resize(min_size, max_size)

    async def drain(self) -> None:
        await run_async(self._drain())

    async def check(self) -> None:
        await run_async(self._check_idle_connections())

    @staticmethod
    async def check_connection(conn: AsyncConnection[Any]) -> None:
        await conn._run_command("")

    async def __aenter__(self) -> Self:
        self._open()
        return self

    async def __aexit__(self, *details: object) -> None:
        await self.close()


class NullConnectionPool(NullPoolCommon[CT], ConnectionPool[CT]):
    """Closes a returned connection, unless a request is waiting for it."""


class AsyncNullConnectionPool(NullPoolCommon[CT], AsyncConnectionPool[CT]):
    """`NullConnectionPool`, for asyncio."""


class _Checkout(Generic[CT]):
    __slots__ = ("_connection", "_pool", "_timeout")

    def __init__(self, pool: ConnectionPool[CT], timeout: float | None) -> None:
        self._pool = pool
        self._timeout = timeout

    def __enter__(self) -> CT:
        self._connection = self._pool.getconn(self._timeout)
        return self._connection

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            self._connection.__exit__(kind, error, traceback)
        finally:
            # With `close_returns`, the block may have returned it already.
            if self._connection._pool:
                self._pool.putconn(self._connection)


class _AsyncCheckout(Generic[CT]):
    __slots__ = ("_connection", "_pool", "_timeout")

    def __init__(self, pool: AsyncConnectionPool[CT], timeout: float | None) -> None:
        self._pool = pool
        self._timeout = timeout

    async def __aenter__(self) -> CT:
        self._connection = await self._pool.getconn(self._timeout)
        return self._connection

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            await self._connection.__aexit__(kind, error, traceback)
        finally:
            if self._connection._pool:
                await self._pool.putconn(self._connection)
