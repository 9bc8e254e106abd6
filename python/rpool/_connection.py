"""Borrowed connections. Executing, committing and releasing are native."""

from __future__ import annotations

import math
import time
from collections.abc import AsyncGenerator, Callable, Generator
from contextvars import ContextVar
from types import GenericAlias
from typing import TYPE_CHECKING, Any, ClassVar, Generic, overload

from . import _two_phase, errors
from ._cursor import AsyncCursor, Cursor
from ._generators import Steps, run, run_async
from ._info import ConnectionInfo
from ._notify import Notify as Notify
from ._pipeline import AsyncPipeline, Pipeline
from ._pool_factory import open_pool
from ._replacement import format_repr
from ._rpool import BaseConnection, BasePool
from ._runtime import logger
from ._server_cursor import AsyncServerCursor, ServerCursor
from ._transaction import AsyncTransaction, IsolationLevel, Transaction
from .adapt import AdaptersMap
from .pq import PGconn
from .rows import Row, T, tuple_row
from .sql import quote

if TYPE_CHECKING:
    from typing_extensions import Self

    from ._typing import Awaited, Params, Query
    from ._xid import Xid
    from .rows import RowFactory

_DEFAULT_ADAPTERS = AdaptersMap()


# Set by psycopg_pool's classes while they call an overridden or instrumented `connect`.
borrow_override: ContextVar[Callable[[str, dict[str, Any]], Any] | None] = ContextVar(
    "rpool_borrow_override", default=None
)
_ATTRIBUTE_OPTIONS = ("autocommit", "row_factory", "cursor_factory", "context")


class ConnectionCommon(BaseConnection):
    """The base of both connection classes. Defaults are class attributes, to keep borrows fast."""

    Warning = errors.Warning
    Error = errors.Error
    InterfaceError = errors.InterfaceError
    DatabaseError = errors.DatabaseError
    DataError = errors.DataError
    OperationalError = errors.OperationalError
    IntegrityError = errors.IntegrityError
    InternalError = errors.InternalError
    ProgrammingError = errors.ProgrammingError
    NotSupportedError = errors.NotSupportedError

    _is_async: ClassVar[bool]
    _default_cursor: ClassVar[type[Cursor[Any]] | type[AsyncCursor[Any]]]
    server_cursor_factory: Callable[..., Any]

    _isolation_level: IsolationLevel | None = None
    _read_only: bool | None = None
    _deferrable: bool | None = None
    _notice_handlers: tuple[Callable[[errors.Diagnostic], object], ...] = ()
    _notify_handlers: tuple[Callable[[Notify], object], ...] = ()
    # The psycopg_pool object that lent it.
    _pool: Any = None
    _depth = 0
    _is_out_of_order = False
    _xid: str | None = None
    _prepared = False

    # Accepted for psycopg's sake. The pool's `statement_cache_size` controls what is prepared.
    prepare_threshold: int | None = 5
    prepared_max: int | None = 100

    def __class_getitem__(cls, row_type: Any) -> Any:
        """Libraries annotate with `BaseConnection[Any]`. The subclasses are `Generic`."""
        inherited = getattr(super(), "__class_getitem__", None)
        return inherited(row_type) if inherited else GenericAlias(cls, row_type)

    @property
    def connection(self) -> Self:
        return self

    @property
    def pgconn(self) -> PGconn:
        return PGconn(self)

    @property
    def info(self) -> ConnectionInfo:
        return ConnectionInfo(self)

    @property
    def isolation_level(self) -> IsolationLevel | None:
        """The isolation level of later transactions, or `None` for the server's default."""
        return self._isolation_level

    @isolation_level.setter
    def isolation_level(self, value: IsolationLevel | None) -> None:
        self._set_characteristic(
            "isolation_level", None if value is None else IsolationLevel(value)
        )

    @property
    def read_only(self) -> bool | None:
        return self._read_only

    @read_only.setter
    def read_only(self, value: bool | None) -> None:
        self._set_characteristic("read_only", None if value is None else bool(value))

    @property
    def deferrable(self) -> bool | None:
        return self._deferrable

    @deferrable.setter
    def deferrable(self, value: bool | None) -> None:
        self._set_characteristic("deferrable", None if value is None else bool(value))

    def _set_characteristic(self, name: str, value: object) -> None:
        self._check_idle(name)
        setattr(self, f"_{name}", value)
        clauses = ["BEGIN"]
        if self._isolation_level is not None:
            clauses.append(f"ISOLATION LEVEL {self._isolation_level.name.replace('_', ' ')}")
        if self._read_only is not None:
            clauses.append("READ ONLY" if self._read_only else "READ WRITE")
        if self._deferrable is not None:
            clauses.append("DEFERRABLE" if self._deferrable else "NOT DEFERRABLE")
        self._set_begin(" ".join(clauses))

    def cancel(self) -> None:
        """Cancel the running query, from any thread or task. It does not wait."""
        if self._xid is not None and self._prepared:
            raise errors.ProgrammingError("cancel() cannot be used with a prepared transaction")
        super().cancel()

    def xid(self, format_id: int, gtrid: str, bqual: str) -> Xid:
        from ._xid import Xid

        return Xid.from_parts(format_id, gtrid, bqual)

    def add_notice_handler(self, callback: Callable[[errors.Diagnostic], object]) -> None:
        """Call `callback` with each of the server's notices, until the release."""
        self._notice_handlers += (callback,)

    def remove_notice_handler(self, callback: Callable[[errors.Diagnostic], object]) -> None:
        self._notice_handlers = _remove_item(self._notice_handlers, callback)

    def add_notify_handler(self, callback: Callable[[Notify], object]) -> None:
        """Call `callback` with each notification that arrives with a query's response."""
        self._notify_handlers += (callback,)
        self._set_has_notify_handlers(True)

    def remove_notify_handler(self, callback: Callable[[Notify], object]) -> None:
        self._notify_handlers = _remove_item(self._notify_handlers, callback)
        self._set_has_notify_handlers(bool(self._notify_handlers))

    def _on_notice(self, fields: dict[str, str]) -> None:
        _call_handlers(self._notice_handlers, errors.Diagnostic(fields))

    def _on_notify(self, notify: Notify) -> None:
        _call_handlers(self._notify_handlers, notify)

    def _create_server_cursor(
        self, name: str, row_factory: Any, scrollable: bool | None, withhold: bool
    ) -> Any:
        return self.server_cursor_factory(
            self, name, row_factory=row_factory, scrollable=scrollable, withhold=withhold
        )

    def _run_steps(self, steps: Steps[Any]) -> Any:
        return run_async(steps) if self._is_async else run(steps)

    def _fetch_internal_rows(self, sql: str, *values: object) -> Steps[list[tuple[Any, ...]]]:
        """Run an internal query, without the user's conversions and without a BEGIN."""
        cursor: Any = self._default_cursor
        cursor = cursor(self, row_factory=tuple_row)
        cursor.adapters = _DEFAULT_ADAPTERS
        yield cursor._run_script(sql % tuple(quote(value, _DEFAULT_ADAPTERS) for value in values))
        rows: list[tuple[Any, ...]] = yield cursor.fetchall()
        return rows

    def _format_status(self) -> str:
        if self.closed:
            return "[BAD]"
        pipeline = f", pipeline={self._pipeline.status.name}" if self._pipeline else ""
        return f"[{self.info.transaction_status.name}{pipeline}]"

    def __repr__(self) -> str:
        try:
            host, port, dbname, user, *_ = self._get_identity()
        except errors.Error:
            return format_repr(self, self._format_status())
        location = f"{user}@{host}:{port}/{dbname}"
        return format_repr(self, f"{self._format_status()} {location!r}")


class Connection(ConnectionCommon, Generic[Row]):
    """A borrowed connection. A `with` block commits, or rolls back, and then releases it."""

    _is_async = False
    _default_cursor = Cursor
    server_cursor_factory = ServerCursor

    if TYPE_CHECKING:

        @overload  # type: ignore[override]
        def cursor(self, *, binary: bool = False) -> Cursor[Row]: ...
        @overload
        def cursor(self, *, binary: bool = False, row_factory: RowFactory[T]) -> Cursor[T]: ...
        @overload
        def cursor(
            self,
            name: str,
            *,
            binary: bool = False,
            scrollable: bool | None = None,
            withhold: bool = False,
        ) -> ServerCursor[Row]: ...
        @overload
        def cursor(
            self,
            name: str,
            *,
            binary: bool = False,
            row_factory: RowFactory[T],
            scrollable: bool | None = None,
            withhold: bool = False,
        ) -> ServerCursor[T]: ...
        def cursor(self, name: str = "", **options: Any) -> Any: ...
        def execute(
            self,
            query: Query,
            params: Params | None = None,
            *,
            prepare: bool | None = None,
            binary: bool = False,
        ) -> Cursor[Row]: ...
        def commit(self) -> None: ...
        def rollback(self) -> None: ...
        def close(self) -> None: ...

    @overload
    @classmethod
    def connect(
        cls, conninfo: str = "", *, row_factory: RowFactory[T], **options: Any
    ) -> Connection[T]: ...
    @overload
    @classmethod
    def connect(cls, conninfo: str = "", **options: Any) -> Connection: ...
    @classmethod
    def connect(cls, conninfo: str = "", **options: Any) -> Any:
        """Borrow from the process's pool for these settings. The arguments are `Pool`'s."""
        if borrow := borrow_override.get():
            return _apply_options(_borrow_once(borrow, conninfo, options), options)
        return open_pool(BasePool(), conninfo, cls, "unlimited", **options).borrow()

    def transaction(
        self, savepoint_name: str | None = None, force_rollback: bool = False
    ) -> Transaction:
        """A block that is a transaction, or a savepoint if one is already open."""
        return Transaction(self, savepoint_name, force_rollback)

    def pipeline(self) -> Pipeline:
        """A block whose statements are sent together, without waiting for each result."""
        return self._pipeline or Pipeline(self)

    def set_autocommit(self, value: bool) -> None:
        self.autocommit = value

    def set_isolation_level(self, value: IsolationLevel | None) -> None:
        self.isolation_level = value

    def set_read_only(self, value: bool | None) -> None:
        self.read_only = value

    def set_deferrable(self, value: bool | None) -> None:
        self.deferrable = value

    def cancel_safe(self, *, timeout: float = 30.0) -> None:
        self.cancel()

    def notifies(
        self, *, timeout: float | None = None, stop_after: int | None = None
    ) -> Generator[Notify, None, None]:
        """Yield notifications, for `timeout` seconds in total or until `stop_after` arrived."""
        for remaining in _iter_remaining_timeouts(timeout, stop_after):
            if not (notify := self._wait_for_notify(remaining)):
                return
            yield notify

    def tpc_begin(self, xid: Xid | str) -> None:
        run(_two_phase.begin(self, xid))

    def tpc_prepare(self) -> None:
        run(_two_phase.prepare(self))

    def tpc_commit(self, xid: Xid | str | None = None) -> None:
        run(_two_phase.finish(self, True, xid))

    def tpc_rollback(self, xid: Xid | str | None = None) -> None:
        run(_two_phase.finish(self, False, xid))

    def tpc_recover(self) -> list[Xid]:
        return run(_two_phase.recover(self))


class AsyncConnection(ConnectionCommon, Generic[Row]):
    """`Connection`, for asyncio. Cancelling a task cancels its query."""

    _is_async = True
    _default_cursor = AsyncCursor
    server_cursor_factory = AsyncServerCursor

    if TYPE_CHECKING:

        @overload  # type: ignore[override]
        def cursor(self, *, binary: bool = False) -> AsyncCursor[Row]: ...
        @overload
        def cursor(self, *, binary: bool = False, row_factory: RowFactory[T]) -> AsyncCursor[T]: ...
        @overload
        def cursor(
            self,
            name: str,
            *,
            binary: bool = False,
            scrollable: bool | None = None,
            withhold: bool = False,
        ) -> AsyncServerCursor[Row]: ...
        @overload
        def cursor(
            self,
            name: str,
            *,
            binary: bool = False,
            row_factory: RowFactory[T],
            scrollable: bool | None = None,
            withhold: bool = False,
        ) -> AsyncServerCursor[T]: ...
        def cursor(self, name: str = "", **options: Any) -> Any: ...
        def execute(
            self,
            query: Query,
            params: Params | None = None,
            *,
            prepare: bool | None = None,
            binary: bool = False,
        ) -> Awaited[AsyncCursor[Row]]: ...
        def commit(self) -> Awaited[None]: ...
        def rollback(self) -> Awaited[None]: ...
        def close(self) -> Awaited[None]: ...

    @overload
    @classmethod
    async def connect(
        cls, conninfo: str = "", *, row_factory: RowFactory[T], **options: Any
    ) -> AsyncConnection[T]: ...
    @overload
    @classmethod
    async def connect(cls, conninfo: str = "", **options: Any) -> AsyncConnection: ...
    @classmethod
    async def connect(cls, conninfo: str = "", **options: Any) -> Any:
        """Borrow from the process's pool for these settings. The arguments are `AsyncPool`'s."""
        if borrow := borrow_override.get():
            return _apply_options(await _borrow_once(borrow, conninfo, options), options)
        return await open_pool(BasePool(), conninfo, cls, "unlimited", **options).borrow()

    def transaction(
        self, savepoint_name: str | None = None, force_rollback: bool = False
    ) -> AsyncTransaction:
        return AsyncTransaction(self, savepoint_name, force_rollback)

    def pipeline(self) -> AsyncPipeline:
        return self._pipeline or AsyncPipeline(self)

    async def set_autocommit(self, value: bool) -> None:
        self.autocommit = value

    async def set_isolation_level(self, value: IsolationLevel | None) -> None:
        self.isolation_level = value

    async def set_read_only(self, value: bool | None) -> None:
        self.read_only = value

    async def set_deferrable(self, value: bool | None) -> None:
        self.deferrable = value

    async def cancel_safe(self, *, timeout: float = 30.0) -> None:
        self.cancel()

    async def notifies(
        self, *, timeout: float | None = None, stop_after: int | None = None
    ) -> AsyncGenerator[Notify, None]:
        for remaining in _iter_remaining_timeouts(timeout, stop_after):
            if not (notify := await self._wait_for_notify(remaining)):
                return
            yield notify

    async def tpc_begin(self, xid: Xid | str) -> None:
        await run_async(_two_phase.begin(self, xid))

    async def tpc_prepare(self) -> None:
        await run_async(_two_phase.prepare(self))

    async def tpc_commit(self, xid: Xid | str | None = None) -> None:
        await run_async(_two_phase.finish(self, True, xid))

    async def tpc_rollback(self, xid: Xid | str | None = None) -> None:
        await run_async(_two_phase.finish(self, False, xid))

    async def tpc_recover(self) -> list[Xid]:
        return await run_async(_two_phase.recover(self))


def _borrow_once(borrow: Callable[..., Any], conninfo: str, options: dict[str, Any]) -> Any:
    """Call a `borrow_override`. Further connections that the caller opens are ordinary ones."""
    borrow_override.set(None)
    return borrow(conninfo, {key: options[key] for key in options.keys() - _ATTRIBUTE_OPTIONS})


def _apply_options(connection: Any, options: dict[str, Any]) -> Any:
    for name in _ATTRIBUTE_OPTIONS:
        if value := options.get(name):
            if name == "context":
                connection.adapters = value.adapters
            else:
                setattr(connection, name, value)
    return connection


def _iter_remaining_timeouts(
    timeout: float | None, count: int | None
) -> Generator[float, None, None]:
    """Yield the remaining part of `timeout`, at most `count` times."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    wait_count = 0
    while count is None or wait_count < count:
        yield deadline - time.monotonic()
        wait_count += 1


def _remove_item(items: tuple[T, ...], item: T) -> tuple[T, ...]:
    index = items.index(item)
    return items[:index] + items[index + 1 :]


def _call_handlers(handlers: tuple[Callable[[T], object], ...], value: T) -> None:
    for handler in handlers:
        try:
            handler(value)
        except Exception as error:
            logger.exception("the handler %r failed: %r", handler, error)
