"""SQLAlchemy's pool interface over rpool's pool: a checkout borrows, and a checkin releases.

rpool owns the connections and the wait queue. This pool keeps SQLAlchemy's records, one for each
concurrent checkout. The `connect` event fires once for a record; at later checkouts the record
receives another rpool connection, on which the listeners' state is restored.
"""

from __future__ import annotations

import threading
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from sqlalchemy.pool import ConnectionPoolEntry, Pool, PoolProxiedConnection
from sqlalchemy.pool.base import _ConnectionRecord

from .._connection_state import Recorder
from ..errors import OperationalError, PoolClosed
from ..pq import TransactionStatus
from ._listener_state import ListenerState
from ._pool_handle import PasswordProvider, PoolHandle

if TYPE_CHECKING:
    from ._dialect import Dialect

connecting_record: ContextVar[Record | None] = ContextVar("rpool_connecting", default=None)
"""The record for which the engine's creator is running. The creator does not pass it on."""


class Record(_ConnectionRecord):
    dbapi_connection: Any

    def __init__(self, pool: EnginePool) -> None:
        super().__init__(pool, connect=False)
        self.pool = pool
        # `None` until the listeners have run, and if their state cannot be restored.
        self.state: ListenerState | None = None
        # Borrowed before the creator runs, so that a waiting checkout creates no record.
        self.preborrowed: tuple[PoolHandle, Any] | None = None
        self.handle: PoolHandle | None = None
        self.recorder: Recorder | None = None

    def is_reusable(self) -> bool:
        is_current = self.state is not None and self.handle is self.pool._handle
        return is_current and not self._is_hard_or_soft_invalidated()

    def get_connection(self) -> Any:
        if self.state and not self._is_hard_or_soft_invalidated():
            connection = self.dbapi_connection
            # A borrower's entries in `info` described a session that has been reset.
            vars(self)["info"] = self.state.copy_info()
            self.state.restore_session(connection)
            self.state.restore_attributes(self.pool._dialect.get_driver_connection(connection))
            return connection
        self.state = self.handle = None
        token = connecting_record.set(self)
        try:
            super().get_connection()
            if self.recorder:
                self._capture_state(self.recorder)
        finally:
            connecting_record.reset(token)
            self.recorder = None
            self._release_preborrowed()
        return self.dbapi_connection

    def connect(self, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Borrow for the creator, with the arguments as the `do_connect` listeners left them."""
        pool = self.pool
        handle = pool._get_handle(args, options)
        if self.preborrowed and self.preborrowed[0] is handle:
            (_, connection), self.preborrowed = self.preborrowed, None
        else:
            self._release_preborrowed()
            handle, connection = pool._borrow(handle)
        self.handle = handle
        self.recorder = Recorder(pool._dialect.get_driver_connection(connection))
        return connection

    def _release_preborrowed(self) -> None:
        if self.preborrowed:
            (_, connection), self.preborrowed = self.preborrowed, None
            connection.close()

    def _capture_state(self, recorder: Recorder) -> None:
        dialect, connection = self.pool._dialect, self.dbapi_connection
        statements = recorder.stop()
        if connection.info.transaction_status == TransactionStatus.INERROR:
            connection.rollback()
        else:
            connection.commit()
        # The session's own log also has the settings of cursors that the recorder did not see.
        snapshot = None if statements is None else connection._capture_session(statements)
        if snapshot is not None:
            self.state = ListenerState(
                dialect.get_driver_connection(connection), snapshot or None, self.info
            )


class EnginePool(Pool):
    """The default `poolclass` of `postgresql+rpool://`. It takes `QueuePool`'s arguments.

    `pool_size` plus `max_overflow` is rpool's `max_size`, and `recycle` is its `max_lifetime`.
    `pre_ping` and `use_lifo` have no effect: rpool validates every connection at borrow.
    """

    _dialect: Dialect

    def __init__(
        self,
        creator: Any,
        pool_size: int | None = None,
        max_overflow: int | None = None,
        timeout: float | None = None,
        use_lifo: bool = False,
        recycle: float = -1,
        pre_ping: bool = False,
        **kw: Any,
    ) -> None:
        super().__init__(creator, **kw)
        self._pool_size = pool_size
        self._max_overflow = max_overflow
        self._timeout = timeout
        self._lifetime = recycle
        self._records: list[Record] = []
        self._handle: PoolHandle | None = None
        self._first_checkout_lock = threading.RLock()

    def connect(self) -> PoolProxiedConnection:
        # Until there is a handle to wait on, each thread would create a record and fire `connect`.
        if self._handle is None and not self._dialect.is_async:
            with self._first_checkout_lock:
                if self._handle is None:
                    return super().connect()
        return super().connect()

    def _get_limits(self) -> dict[str, Any]:
        limits: dict[str, Any] = {}
        if self._pool_size is not None or self._max_overflow is not None:
            overflow = 10 if self._max_overflow is None else self._max_overflow
            is_unlimited = self.size() == 0 or overflow < 0
            limits["max_size"] = "unlimited" if is_unlimited else self.size() + overflow
            limits["_kind"] = "exclusive"
        if self._lifetime >= 0:
            limits["max_lifetime"] = max(self._lifetime, 0.001)
        return limits

    def _get_handle(self, args: tuple[Any, ...], options: dict[str, Any]) -> PoolHandle:
        """Return the engine's handle, unless a `do_connect` listener has chosen another server."""
        options = options | self._get_limits()
        password = options.get("password")
        may_change = isinstance(password, str) and self._dialect.dispatch.do_connect
        # A keeper cannot call a function for the password.
        if may_change and "keeper" not in options:
            options["password"] = PasswordProvider(str(password))
        handle = self._handle
        if handle and handle.try_adopt(args, options):
            return handle
        if handle and handle.has_failed:
            self.dispose()
        handle = PoolHandle(self._dialect, args, options)
        # Another thread may have created the engine's handle meanwhile.
        current = self._handle = self._handle or handle
        return current if current.try_adopt(args, options) else handle

    def _borrow(self, handle: PoolHandle) -> tuple[PoolHandle, Any]:
        """Borrow from `handle`, or from its replacement if it is closed meanwhile."""
        while True:
            connection = None
            with suppress(PoolClosed):
                connection = handle.borrow(self._timeout)
            if connection is not None and not handle.pool.closed:
                return handle, connection
            if connection is not None:
                connection.close()
            handle = self._get_handle(handle.args, handle.options)

    def _do_get(self) -> ConnectionPoolEntry:
        preborrowed = None
        if handle := self._handle:
            try:
                preborrowed = self._borrow(handle)
            except OperationalError:
                # A listener may have a newer password, or another server.
                if not self._dialect.dispatch.do_connect:
                    raise
            handle.has_failed = preborrowed is None
        try:
            record = self._records.pop()
        except IndexError:
            record = Record(self)
        if preborrowed and record.handle is preborrowed[0] and record.is_reusable():
            record.dbapi_connection = preborrowed[1]
        else:
            record.preborrowed, record.state = preborrowed, None
            record.close()
        return record

    def _do_return_conn(self, record: ConnectionPoolEntry) -> None:
        assert isinstance(record, Record)
        connection = record.dbapi_connection
        if record.is_reusable():
            # Before the release, so that the connection's next borrower finds the record.
            self._records.append(record)
            connection.close()
            return
        if connection is not None and record._is_hard_or_soft_invalidated():
            self._dialect.do_terminate(connection)
        record.close()
        self._records.append(record)

    def _invalidate(
        self,
        connection: PoolProxiedConnection,
        exception: BaseException | None = None,
        _checkin: bool = True,
    ) -> None:
        before = self._invalidate_time
        super()._invalidate(connection, exception, _checkin)
        if self._handle and self._invalidate_time != before:
            self._handle.clear()

    def dispose(self) -> None:
        handle, self._handle = self._handle, None
        records, self._records = self._records, []
        for record in records:
            record.close()
        if handle:
            handle.close()

    def recreate(self) -> EnginePool:
        return type(self)(
            self._creator,
            pool_size=self._pool_size,
            max_overflow=self._max_overflow,
            timeout=self._timeout,
            recycle=self._lifetime,
            echo=self.echo,
            logging_name=self._orig_logging_name,
            reset_on_return=self._reset_on_return,
            dialect=self._dialect,
            _dispatch=self.dispatch,
        )

    def stats(self) -> dict[str, Any]:
        """Return `rpool.Pool.stats()`, or an empty dict before the first checkout."""
        return self._handle.pool.stats() if self._handle else {}

    def size(self) -> int:
        return 5 if self._pool_size is None else self._pool_size

    def timeout(self) -> float | None:
        return self._timeout

    def checkedin(self) -> int:
        return int(self.stats().get("idle", 0))

    def checkedout(self) -> int:
        return int(self.stats().get("borrowed", 0))

    def overflow(self) -> int:
        return int(self.stats().get("size", 0)) - self.size()

    def status(self) -> str:
        return f"rpool: {self.checkedin()} idle, {self.checkedout()} borrowed"
