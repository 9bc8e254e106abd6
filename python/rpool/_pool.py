"""Handles on the process's pools. Borrowing and releasing are native."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Generic, overload

from ._connection import AsyncConnection, Connection
from ._pool_factory import open_pool
from ._rpool import BasePool
from .rows import Row, T, TupleRow

if TYPE_CHECKING:
    from typing_extensions import Self

    from ._rpool import Operation
    from ._typing import Awaited
    from .rows import RowFactory


class _PoolCommon(BasePool):
    def _open_with(self, conninfo: str, default_class: type, options: dict[str, Any]) -> None:
        connection_class = options.pop("connection_class", default_class)
        open_pool(self, conninfo, connection_class, options.pop("_kind", "shared"), **options)

    def __repr__(self) -> str:
        label = self._label
        state = "[closed]" if label is None else repr(label)
        return f"<rpool.{type(self).__name__} {state} at {id(self):#x}>"


class Pool(_PoolCommon, Generic[Row]):
    """A handle on the process's pool for these settings. It connects at first use.

    `options` are libpq's keywords and the pool's own, such as `max_size`. `password` may be a
    function, called for each new connection. `autocommit`, `row_factory`, `cursor_factory` and
    `context` are the initial attributes of borrowed connections.
    """

    @overload
    def __init__(
        self: Pool[T], conninfo: str = "", *, row_factory: RowFactory[T], **options: Any
    ) -> None: ...
    @overload
    def __init__(self: Pool[TupleRow], conninfo: str = "", **options: Any) -> None: ...
    def __init__(self, conninfo: str = "", **options: Any) -> None:
        self._open_with(conninfo, Connection, options)

    if TYPE_CHECKING:

        @overload  # type: ignore[override]
        def borrow(
            self, timeout: float | None = None, *, autocommit: bool | None = None
        ) -> Connection[Row]: ...
        @overload
        def borrow(
            self,
            timeout: float | None = None,
            *,
            autocommit: bool | None = None,
            row_factory: RowFactory[T],
        ) -> Connection[T]: ...
        def borrow(self, timeout: float | None = None, **options: Any) -> Any: ...
        def resume(self, token: str) -> Connection[Row]: ...
        def park(self, connection: Any) -> str: ...
        def release(self, connection: Any) -> None: ...
        def clear(self) -> None: ...
        def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()


class AsyncPool(_PoolCommon, Generic[Row]):
    """`Pool`, for asyncio. It can be created without a running loop, and shared between loops."""

    @overload
    def __init__(
        self: AsyncPool[T], conninfo: str = "", *, row_factory: RowFactory[T], **options: Any
    ) -> None: ...
    @overload
    def __init__(self: AsyncPool[TupleRow], conninfo: str = "", **options: Any) -> None: ...
    def __init__(self, conninfo: str = "", **options: Any) -> None:
        self._open_with(conninfo, AsyncConnection, options)

    if TYPE_CHECKING:

        @overload  # type: ignore[override]
        def borrow(
            self, timeout: float | None = None, *, autocommit: bool | None = None
        ) -> Operation[AsyncConnection[Row]]: ...
        @overload
        def borrow(
            self,
            timeout: float | None = None,
            *,
            autocommit: bool | None = None,
            row_factory: RowFactory[T],
        ) -> Operation[AsyncConnection[T]]: ...
        def borrow(self, timeout: float | None = None, **options: Any) -> Any: ...
        def resume(self, token: str) -> Operation[AsyncConnection[Row]]: ...
        def park(self, connection: Any) -> Awaited[str]: ...
        def release(self, connection: Any) -> Awaited[None]: ...
        def clear(self) -> Awaited[None]: ...
        def close(self) -> Awaited[None]: ...

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *details: object) -> None:
        await self.close()
