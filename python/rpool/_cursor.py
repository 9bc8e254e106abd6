"""Client-side cursors. Executing and fetching are native."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Generic

from ._copy import AsyncCopy, Copy
from ._replacement import format_repr
from ._rpool import BaseCursor, Transfer
from .errors import OperationalError
from .pq import PGresult
from .rows import Row

if TYPE_CHECKING:
    from typing_extensions import Self

    from ._connection import AsyncConnection, Connection
    from ._typing import Awaited, Params, Query
    from .copy import AsyncWriter, Writer
    from .rows import RowFactory

NATIVE_EXECUTE = BaseCursor.execute


class CursorCommon(BaseCursor):
    _binding = "server"

    @property
    def pgresult(self) -> PGresult | None:
        """The current result's columns and counts."""
        fields = None if self.closed else self._describe_result()
        return None if fields is None else PGresult(*fields)

    @property
    def _encoding(self) -> str:
        """psycopg's row factories read this."""
        connection: Any = self.connection
        return "utf-8" if connection.closed else str(connection.info.encoding)

    @property
    def _query(self) -> SimpleNamespace | None:
        """Django's backend for psycopg reads `_query.query`."""
        return None if self._last_sql is None else SimpleNamespace(query=self._last_sql)

    def setinputsizes(self, sizes: Sequence[Any]) -> None:
        """Does nothing, as PEP 249 allows."""

    def setoutputsize(self, size: Any, column: int | None = None) -> None:
        """Does nothing, as PEP 249 allows."""

    @staticmethod
    def _get_scroll_target(value: int, mode: str, position: int | None) -> int:
        """Return the row index that `scroll(value, mode)` selects from `position`."""
        if mode not in ("relative", "absolute"):
            raise ValueError(f"bad mode: {mode}. It should be 'relative' or 'absolute'")
        return value + (position or 0) * (mode == "relative")

    def _iter_results(self) -> Iterator[Self]:
        if self.statusmessage is not None:
            self._select_result(0)
            yield self
            while self.nextset():
                yield self

    def _start_stream(
        self, query: Query, params: Params | None, binary: bool | None, size: int
    ) -> Transfer:
        if size < 1:
            raise ValueError(f"size must be >= 1, not {size}")
        return self._create_stream(query, params, binary)

    def _iter_streamed_rows(self, rows: list[tuple[Any, ...]]) -> Iterator[Any]:
        connection, factory = self.connection, self.row_factory
        make_row = factory(self)
        for row in rows:
            if connection._is_released:
                raise OperationalError("the connection was closed during stream()")
            if factory is not self.row_factory:
                factory = self.row_factory
                make_row = factory(self)
            yield make_row(row)

    def _format_state(self) -> str:
        connection: Any = self.connection
        result = self.pgresult
        state = "closed" if self.closed else result.status.name if result else "no result"
        return f"[{state}] {connection._format_status()}"

    def __repr__(self) -> str:
        return format_repr(self, self._format_state())


class Cursor(CursorCommon, Generic[Row]):
    """Runs queries, with their parameters bound on the server."""

    if TYPE_CHECKING:

        def __init__(
            self, connection: Connection[Any], *, row_factory: RowFactory[Row] | None = None
        ) -> None: ...
        @property
        def connection(self) -> Connection[Any]: ...
        def execute(
            self,
            query: Query,
            params: Params | None = None,
            *,
            prepare: bool | None = None,
            binary: bool | None = None,
        ) -> Self: ...
        def executemany(
            self, query: Query, params_seq: Iterable[Params], *, returning: bool = False
        ) -> None: ...
        def fetchone(self) -> Row | None: ...
        def fetchmany(self, size: int | None = None) -> list[Row]: ...
        def fetchall(self) -> list[Row]: ...
        def close(self) -> None: ...
        def __next__(self) -> Row: ...

    def scroll(self, value: int, mode: str = "relative") -> None:
        self._load_result()
        self._seek(self._get_scroll_target(value, mode, self.rownumber))

    def set_result(self, index: int) -> Self:
        """Move to one of the last request's results."""
        self._select_result(index)
        return self

    def results(self) -> Iterator[Self]:
        """Move to each of the last request's results in turn."""
        return self._iter_results()

    def copy(
        self, statement: Query, params: Params | None = None, *, writer: Writer | None = None
    ) -> Copy:
        """Run a COPY FROM STDIN or TO STDOUT, for the duration of a `with` block."""
        return Copy._for_statement(self, statement, params, writer)

    def stream(
        self,
        query: Query,
        params: Params | None = None,
        *,
        binary: bool | None = None,
        size: int = 1,
    ) -> Iterator[Row]:
        """Yield a query's rows as they arrive. Stopping early cancels the query."""
        transfer = self._start_stream(query, params, binary, size)
        try:
            while rows := transfer.read():
                yield from self._iter_streamed_rows(rows)
        finally:
            transfer.abort()


class AsyncCursor(CursorCommon, Generic[Row]):
    """`Cursor`, for asyncio."""

    if TYPE_CHECKING:

        def __init__(
            self, connection: AsyncConnection[Any], *, row_factory: RowFactory[Row] | None = None
        ) -> None: ...
        @property
        def connection(self) -> AsyncConnection[Any]: ...
        def execute(
            self,
            query: Query,
            params: Params | None = None,
            *,
            prepare: bool | None = None,
            binary: bool | None = None,
        ) -> Awaited[Self]: ...
        def executemany(
            self, query: Query, params_seq: Iterable[Params], *, returning: bool = False
        ) -> Awaited[None]: ...
        def fetchone(self) -> Awaited[Row | None]: ...
        def fetchmany(self, size: int | None = None) -> Awaited[list[Row]]: ...
        def fetchall(self) -> Awaited[list[Row]]: ...
        def close(self) -> Awaited[None]: ...
        def __anext__(self) -> Awaited[Row]: ...

    async def scroll(self, value: int, mode: str = "relative") -> None:
        await self._load_result()
        self._seek(self._get_scroll_target(value, mode, self.rownumber))

    async def set_result(self, index: int) -> Self:
        self._select_result(index)
        return self

    async def results(self) -> AsyncIterator[Self]:
        for cursor in self._iter_results():
            yield cursor

    def copy(
        self, statement: Query, params: Params | None = None, *, writer: AsyncWriter | None = None
    ) -> AsyncCopy:
        return AsyncCopy._for_statement(self, statement, params, writer)

    def stream(
        self,
        query: Query,
        params: Params | None = None,
        *,
        binary: bool | None = None,
        size: int = 1,
    ) -> AsyncStream[Row]:
        return AsyncStream(self, self._start_stream(query, params, binary, size))


class AsyncStream(Generic[Row]):
    """Not an async generator, whose cleanup after a `break` would be deferred."""

    def __init__(self, cursor: AsyncCursor[Row], transfer: Transfer) -> None:
        self._cursor = cursor
        self._transfer = transfer
        self._rows: Iterator[Row] = iter(())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Row:
        for row in self._rows:
            return row
        if not (rows := await self._transfer.read()):
            raise StopAsyncIteration
        self._rows = self._cursor._iter_streamed_rows(rows)
        return next(self._rows)

    async def aclose(self) -> None:
        self._transfer.abort()


class ClientCursorMixin:
    """List it before a cursor base class to merge parameters into the SQL as literals."""

    _binding = "client"


class ClientCursor(ClientCursorMixin, Cursor[Row]):
    """Writes parameters into the SQL, so they work in DDL and across several statements."""


class AsyncClientCursor(ClientCursorMixin, AsyncCursor[Row]):
    """`ClientCursor`, for asyncio."""


class RawCursorMixin:
    """List it before a cursor base class to use PostgreSQL's own `$1` placeholders."""

    _binding = "raw"


class RawCursor(RawCursorMixin, Cursor[Row]):
    """Takes PostgreSQL's own `$1` placeholders."""


class AsyncRawCursor(RawCursorMixin, AsyncCursor[Row]):
    """`RawCursor`, for asyncio."""
