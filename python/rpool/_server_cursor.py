"""Named cursors, whose rows stay on the server until they are fetched."""

from __future__ import annotations

from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ._cursor import AsyncCursor, Cursor, CursorCommon, RawCursorMixin
from ._generators import Steps, run, run_async
from ._rpool import BaseCursor
from .errors import InvalidCursorName, NotSupportedError
from .pq import TransactionStatus
from .rows import Row
from .sql import SQL, Identifier, _convert_query

if TYPE_CHECKING:
    from typing_extensions import Self

    from ._connection import ConnectionCommon
    from ._typing import Params, Query
    from .rows import RowFactory


class _ServerCursorCommon(CursorCommon):
    itersize = 1000
    """The number of rows that iteration fetches in each round trip."""

    def __init__(
        self,
        connection: ConnectionCommon,
        name: str,
        *,
        row_factory: RowFactory[Any] | None = None,
        scrollable: bool | None = None,
        withhold: bool = False,
    ) -> None:
        BaseCursor.__init__(self, connection, row_factory=row_factory)
        self.name = name
        self.scrollable = scrollable
        self.withhold = withhold
        self._owner = connection
        self._quoted_name = Identifier(name).as_string()
        self._declared = False
        self._binary: bool | None = None
        self._position = 0
        # Rows that iteration prefetched. Every fetch method consumes these first.
        self._prefetched: deque[Any] = deque()
        self._past_end = False

    @property
    def rownumber(self) -> int | None:
        return self._position if self.description is not None else None

    def _format_state(self) -> str:
        return f"{self.name!r} {super()._format_state()}"

    def executemany(self, *args: Any, **kwargs: Any) -> Any:
        raise NotSupportedError("executemany() is not supported on named cursors")

    def _declare(self, query: Query, params: Params | None, binary: bool | None) -> Steps[None]:
        if self._owner._pipeline:
            raise NotSupportedError("named cursors are not supported in a pipeline")
        if self._declared:
            yield from self._close_portal()
        if isinstance(query, bytes):
            query = query.decode(self._owner.info.encoding)
        scroll = {None: "", True: " SCROLL", False: " NO SCROLL"}[self.scrollable]
        hold = " WITH HOLD" if self.withhold else ""
        declare = SQL("DECLARE ") + Identifier(self.name) + SQL(f"{scroll} CURSOR{hold} FOR ")
        body, params = _convert_query(SQL(query) if isinstance(query, str) else query, params)
        yield self._execute_single(declare + body, params)
        self._declared, self._position, self._past_end = True, 0, False
        self._binary = binary
        self._prefetched.clear()
        yield self._run_script(f"FETCH FORWARD 0 FROM {self._quoted_name}", binary)

    def _prefetch(self, count: int | None) -> Steps[None]:
        amount = "ALL" if count is None else int(count)
        yield self._run_script(f"FETCH FORWARD {amount} FROM {self._quoted_name}", self._binary)
        rows = yield BaseCursor.fetchall(self)
        self._past_end = count is None or len(rows) < count
        self._prefetched.extend(rows)

    def _fetch(self, count: int | None) -> Steps[list[Any]]:
        prefetched = self._prefetched
        if count is None or count > len(prefetched):
            yield from self._prefetch(count and count - len(prefetched))
        if count is None or count >= len(prefetched):
            rows = list(prefetched)
            prefetched.clear()
        else:
            rows = [prefetched.popleft() for _ in range(count)]
        self._position += len(rows)
        return rows

    def _move(self, value: int, mode: str) -> Steps[None]:
        target = self._get_scroll_target(int(value), mode, self._position)
        if 0 <= target - self._position < len(self._prefetched):
            yield from self._fetch(target - self._position)
            return
        yield self._owner._run_command(f"MOVE ABSOLUTE {max(target, 0)} FROM {self._quoted_name}")
        self._prefetched.clear()
        self._position, self._past_end = max(target, 0), False

    def _close_portal(self) -> Steps[None]:
        conn = self._owner
        self._declared = False
        close = f"CLOSE {self._quoted_name}"
        if conn._status == TransactionStatus.INTRANS:
            # Closing a cursor that ended with an earlier transaction would abort the current one.
            try:
                yield conn._run_command(f"SAVEPOINT rpool; {close}; RELEASE rpool")
            except InvalidCursorName:
                yield conn._run_command("ROLLBACK TO rpool; RELEASE rpool")
        elif conn._status == TransactionStatus.IDLE and self.withhold:
            with suppress(InvalidCursorName):
                yield conn._run_command(close)

    def _close(self) -> Steps[None]:
        try:
            if not self.closed:
                yield from self._close_portal()
        finally:
            self._prefetched.clear()
            BaseCursor.close(self)


class ServerCursor(_ServerCursorCommon, Cursor[Row]):
    """A server-side cursor. Create one with `connection.cursor(name)`."""

    def execute(
        self, query: Query, params: Params | None = None, *, binary: bool | None = None, **_: Any
    ) -> Self:
        run(self._declare(query, params, binary))
        return self

    def fetchone(self) -> Row | None:
        return next(iter(self.fetchmany(1)), None)

    def fetchmany(self, size: int | None = None) -> list[Row]:
        return run(self._fetch(size or self.arraysize))

    def fetchall(self) -> list[Row]:
        return run(self._fetch(None))

    def scroll(self, value: int, mode: str = "relative") -> None:
        run(self._move(value, mode))

    def close(self) -> None:
        run(self._close())

    def __next__(self) -> Row:
        if not self._prefetched and not self._past_end:
            run(self._prefetch(self.itersize))
        if not self._prefetched:
            raise StopIteration
        self._position += 1
        row: Row = self._prefetched.popleft()
        return row


class AsyncServerCursor(_ServerCursorCommon, AsyncCursor[Row]):
    """`ServerCursor`, for asyncio."""

    async def execute(
        self, query: Query, params: Params | None = None, *, binary: bool | None = None, **_: Any
    ) -> Self:
        await run_async(self._declare(query, params, binary))
        return self

    async def fetchone(self) -> Row | None:
        return next(iter(await self.fetchmany(1)), None)

    async def fetchmany(self, size: int | None = None) -> list[Row]:
        return await run_async(self._fetch(size or self.arraysize))

    async def fetchall(self) -> list[Row]:
        return await run_async(self._fetch(None))

    async def scroll(self, value: int, mode: str = "relative") -> None:
        await run_async(self._move(value, mode))

    async def close(self) -> None:
        await run_async(self._close())

    async def __anext__(self) -> Row:
        if not self._prefetched and not self._past_end:
            await run_async(self._prefetch(self.itersize))
        if not self._prefetched:
            raise StopAsyncIteration
        self._position += 1
        row: Row = self._prefetched.popleft()
        return row


class RawServerCursor(RawCursorMixin, ServerCursor[Row]):
    """A `ServerCursor` that takes PostgreSQL's own `$1` placeholders."""


class AsyncRawServerCursor(RawCursorMixin, AsyncServerCursor[Row]):
    """`RawServerCursor`, for asyncio."""
