"""psycopg_pool's interface over a pool of the core, for both blocking and asyncio callers.

The core owns the connections, the limits and the wait queue.
"""

from __future__ import annotations

import inspect
import itertools
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any, ClassVar, Generic, TypeVar, get_origin

from ._connection import AsyncConnection, Connection, ConnectionCommon, borrow_override
from ._connection_state import ConnectionState, Recorder
from ._generators import Steps
from ._pool_factory import open_pool
from ._rpool import BasePool
from .conninfo import conninfo_to_dict
from .errors import Error, OperationalError, PoolClosed, PoolTimeout, TooManyRequests
from .pq import TransactionStatus

CT = TypeVar("CT", bound=ConnectionCommon)

logger = logging.getLogger("psycopg.pool")

# Seconds between attempts after a failed login or callback. The delay doubles up to the maximum.
_INITIAL_RETRY_DELAY = 0.05
_MAX_RETRY_DELAY = 2.0
_WAIT_POLL_INTERVAL = 0.005
# For a connection that was kept for a waiter that has since been cancelled.
_NULL_POOL_IDLE_TIMEOUT = 0.5

_NATIVE_CONNECTS = [vars(base)["connect"] for base in (Connection, AsyncConnection)]
_pool_numbers = itertools.count(1)


class PoolCommon(Generic[CT]):
    _default_class: ClassVar[type[ConnectionCommon]]
    _default_min_size: ClassVar[int] = 4

    def __init__(
        self,
        conninfo: str | Callable[[], Any] = "",
        *,
        connection_class: type[CT] | None = None,
        kwargs: dict[str, Any] | Callable[[], Any] | None = None,
        min_size: int | None = None,
        max_size: int | None = None,
        open: bool | None = None,
        configure: Callable[[CT], Any] | None = None,
        check: Callable[[CT], Any] | None = None,
        reset: Callable[[CT], Any] | None = None,
        name: str | None = None,
        close_returns: bool = False,
        timeout: float = 30.0,
        max_waiting: int = 0,
        max_lifetime: float = 3600.0,
        max_idle: float = 600.0,
        reconnect_timeout: float = 300.0,
        reconnect_failed: Callable[[Any], Any] | None = None,
        num_workers: int = 3,
    ) -> None:
        self._min_size, self._max_size = self._validate_sizes(
            self._default_min_size if min_size is None else min_size, max_size
        )
        if num_workers < 1:
            raise ValueError("num_workers must be at least 1")
        self.conninfo = conninfo
        self.kwargs = kwargs or {}
        self.connection_class: Any = connection_class or self._default_class
        self.name = name or f"pool-{next(_pool_numbers)}"
        self.close_returns = close_returns
        self.timeout = timeout
        self.max_waiting = max_waiting
        self.max_lifetime = max_lifetime
        self.max_idle = max_idle
        self.reconnect_timeout = reconnect_timeout
        self.num_workers = num_workers
        self._configure = configure
        self._check = check
        self._reset = reset
        self._reconnect_failed = reconnect_failed

        self._is_open = self._was_opened = False
        self._handle: BasePool | None = None
        self._arguments: tuple[str, dict[str, Any]] | None = None
        self._resolved_arguments: tuple[str, dict[str, Any]] = ("", {})
        self._arguments_deadline = 0.0
        self._has_custom_connect = self._has_keeper = False
        # Whether a borrow needs more than the core's.
        self._needs_steps = True
        self._failing_since: float | None = None
        # What `configure` left, by physical connection. `None` if it cannot be restored.
        self._states: dict[int, ConnectionState | None] = {}
        # Requests that are waiting for a connection or hold one.
        self._active_count = 0
        self._counters: Counter[str] = Counter()
        self._usage_seconds = 0.0
        self._request_count = 0
        self._popped_counters: dict[str, int] = {}
        if open or open is None:
            self._open()

    @property
    def min_size(self) -> int:
        return self._min_size

    @property
    def max_size(self) -> int:
        return self._max_size

    @property
    def closed(self) -> bool:
        return not self._is_open

    def putconn(self, conn: CT) -> Any:
        raise NotImplementedError

    def get_stats(self) -> dict[str, int]:
        """The pool's gauges, and its counters since the last `pop_stats`."""
        stats = self._get_core_stats()
        counters = self._get_counters(stats)
        return {
            "pool_min": self._min_size,
            "pool_max": self._max_size,
            "pool_size": stats["size"] - stats["closing"],
            "pool_available": stats["idle"],
            "requests_waiting": stats["waiting"],
            **{key: value - self._popped_counters.get(key, 0) for key, value in counters.items()},
        }

    def pop_stats(self) -> dict[str, int]:
        """Return `get_stats()`, and restart its counters from 0."""
        stats = self.get_stats()
        for key in self._get_counters(Counter()):
            self._popped_counters[key] = self._popped_counters.get(key, 0) + stats[key]
        return stats

    def _sleep(self, seconds: float) -> Any:
        raise NotImplementedError

    def _resolve(self, result: Any) -> Any:
        """Return the step that produces `result`, which may be a value or an awaitable."""
        raise NotImplementedError

    # procrastinate calls these two, to open a connection outside the pool.
    def _resolve_conninfo(self) -> Any:
        return self._resolve(self.conninfo() if callable(self.conninfo) else self.conninfo)

    def _resolve_kwargs(self) -> Any:
        return self._resolve(self.kwargs() if callable(self.kwargs) else self.kwargs)

    def __repr__(self) -> str:
        return f"<rpool {type(self).__name__} {self.name!r} at {id(self):#x}>"

    def _get_core_stats(self) -> Counter[str]:
        with suppress(PoolClosed):
            if handle := self._handle:
                return Counter({key: int(value) for key, value in handle.stats().items()})
        return Counter()

    def _get_counters(self, core_stats: Counter[str]) -> dict[str, int]:
        totals = self._counters.copy()
        totals.update(core_stats)
        names = ("requests_queued", "requests_wait_ms", "requests_errors", "returns_bad")
        return {name: totals[name] for name in names} | {
            "requests_num": self._request_count,
            "usage_ms": int(self._usage_seconds * 1000),
            "connections_num": totals["opened"] + totals["connect_failures"],
            "connections_errors": totals["connect_failures"],
            "connections_lost": totals["retired_lost"] + totals["retired_unresponsive"],
        }

    def _validate_sizes(self, min_size: int, max_size: int | None) -> tuple[int, int]:
        max_size = min_size if max_size is None else max_size
        if not 0 <= min_size <= max_size or max_size == 0:
            raise ValueError(
                f"min_size={min_size} and max_size={max_size} must satisfy"
                " 0 <= min_size <= max_size and max_size > 0"
            )
        return min_size, max_size

    def _open(self) -> None:
        if self._is_open:
            return
        if self._was_opened:
            raise OperationalError("pool has already been opened/closed and cannot be reused")
        connection_class = get_origin(self.connection_class) or self.connection_class
        connect = inspect.getattr_static(connection_class, "connect")
        self._has_custom_connect = not any(connect is native for native in _NATIVE_CONNECTS)
        if not (self._has_custom_connect or callable(self.conninfo) or callable(self.kwargs)):
            self._open_handle(self.conninfo, self.kwargs)
            self._needs_steps = bool(self._configure or self._check)
        self._is_open = self._was_opened = True

    def _require_open(self) -> None:
        if not self._is_open:
            state = "is already closed" if self._was_opened else "is not open yet"
            raise PoolClosed(f"the pool {self.name!r} {state}")

    def _reject_if_closed(self, connection: CT) -> None:
        if not self._is_open:
            connection._release()
            self._require_open()

    def _open_handle(self, conninfo: str, kwargs: dict[str, Any]) -> BasePool:
        self._has_keeper = bool(kwargs.get("keeper") or conninfo_to_dict(conninfo).get("keeper"))
        keeps_idle = self._default_min_size > 0 or self._has_keeper
        limits: dict[str, Any] = {
            "min_size": self._min_size,
            "max_size": self._max_size or None,
            "max_waiting": self.max_waiting or None,
            "max_lifetime": self.max_lifetime,
            "idle_timeout": self.max_idle if keeps_idle else _NULL_POOL_IDLE_TIMEOUT,
        }
        kind = "exclusive" if self._max_size else "unlimited"
        handle = open_pool(BasePool(), conninfo, self.connection_class, kind, **kwargs | limits)
        self._replace_handle(handle)
        self._arguments = (conninfo, dict(kwargs))
        return handle

    def _replace_handle(self, handle: BasePool | None) -> None:
        # The core's counters outlive a handle. A keeper's are the host's, and are not adjusted.
        if not self._has_keeper:
            self._counters.update(self._get_core_stats())
        previous, self._handle = self._handle, handle
        if not self._has_keeper:
            self._counters.subtract(self._get_core_stats())
        self._states.clear()
        if previous:
            # It takes effect at once; on an asynchronous handle the result is a finished awaitable.
            previous.close()

    def _close(self) -> None:
        self._is_open, self._was_opened = False, self._was_opened or self._is_open
        self._replace_handle(None)

    def _resize(self, min_size: int, max_size: int | None) -> None:
        sizes = self._validate_sizes(min_size, max_size)
        if sizes != (self._min_size, self._max_size):
            self._min_size, self._max_size = sizes
            if self._is_open and self._arguments:
                self._open_handle(*self._arguments)

    def _drain(self) -> Steps[None]:
        self._arguments_deadline = 0.0
        if self._handle:
            yield self._handle.clear()

    def _start_request(self) -> float:
        self._request_count += 1
        self._active_count += 1
        if self._active_count > self._max_size > 0:
            self._counters["requests_queued"] += 1
        return monotonic()

    def _finish_request(self, connection: Any, start_time: float) -> None:
        now = connection._borrow_time = monotonic()
        connection._pool = self
        connection._outlive_blocks()
        self._failing_since = None
        if now - start_time >= 0.001:
            self._counters["requests_wait_ms"] += int((now - start_time) * 1000)

    def _fail_request(self, start_time: float) -> None:
        self._active_count -= 1
        self._counters["requests_errors"] += 1
        self._counters["requests_wait_ms"] += int((monotonic() - start_time) * 1000)

    def _acquire(self, deadline: float, timeout: float, error: Error | None = None) -> Steps[CT]:
        """Retry until `deadline`. `error` is the outcome of an attempt that the caller has made."""
        delay = 0.0
        last_error: Exception | None = error
        cause = None
        while True:
            self._require_open()
            if isinstance(last_error, PoolTimeout) and "max_waiting" in str(last_error):
                raise TooManyRequests(
                    f"the pool {self.name!r} already has {self.max_waiting} requests waiting"
                )
            if last_error and not isinstance(last_error, PoolClosed | PoolTimeout):
                cause = last_error
                yield from self._report_failure(last_error)
                yield self._sleep(max(min(delay, deadline - monotonic()), 0))
                delay = min(max(delay * 2, _INITIAL_RETRY_DELAY), _MAX_RETRY_DELAY)
            if last_error and monotonic() >= deadline:
                message = f"couldn't get a connection after {timeout:.2f} sec"
                raise PoolTimeout(message) from cause or last_error
            try:
                return (yield from self._borrow_and_prepare(deadline))
            except Exception as attempt_error:
                last_error = attempt_error

    def _report_failure(self, error: Exception) -> Steps[None]:
        logger.warning("error connecting in %r: %s", self.name, error)
        self._arguments_deadline = 0.0
        now = monotonic()
        if self._failing_since is None:
            self._failing_since = now
        if now - self._failing_since >= self.reconnect_timeout:
            self._failing_since = None
            if self._reconnect_failed:
                yield self._resolve(self._reconnect_failed(self))

    def _borrow_and_prepare(self, deadline: float) -> Steps[CT]:
        # Functions may return expiring credentials, so they are called again after a failure.
        is_stale = self._handle is None or monotonic() >= self._arguments_deadline
        if is_stale:
            conninfo = yield self._resolve_conninfo()
            self._resolved_arguments = (conninfo, (yield self._resolve_kwargs()))

        def borrow(conninfo: str, options: dict[str, Any]) -> Any:
            self._require_open()
            handle = self._handle
            if handle is None or (is_stale and (conninfo, options) != self._arguments):
                handle = self._open_handle(conninfo, options)
            if is_stale:
                self._arguments_deadline = monotonic() + self.max_lifetime
            return handle.borrow(max(deadline - monotonic(), 0))

        conninfo, kwargs = self._resolved_arguments
        if self._has_custom_connect:
            token = borrow_override.set(borrow)
            try:
                connection = yield self.connection_class.connect(conninfo, **kwargs)
            finally:
                borrow_override.reset(token)
        else:
            connection = yield borrow(conninfo, kwargs)
        try:
            self._require_open()
            if self._configure:
                yield from self._restore_or_configure(connection, self._configure)
            if self._check:
                yield self._check(connection)
        except BaseException:
            connection.retire()
            raise
        prepared: CT = connection
        return prepared

    def _restore_or_configure(self, connection: Any, configure: Callable[[CT], Any]) -> Steps[None]:
        physical_id = connection._physical_id
        if state := self._states.get(physical_id):
            if state.snapshot is not None:
                yield connection._restore_session(state.snapshot)
            state.restore_attributes(connection)
            return
        recorder = None if physical_id in self._states else Recorder(connection)
        yield configure(connection)
        _require_idle(connection, "configure", configure)
        if recorder:
            statements = recorder.stop()
            snapshot = None
            if statements is not None:
                snapshot = yield connection._capture_session(statements)
            # The ids of retired connections are never reported, so the oldest entries are dropped.
            if len(self._states) > 2 * max(self._max_size, 32):
                self._states.pop(next(iter(self._states), 0), None)
            self._states[physical_id] = (
                None if snapshot is None else ConnectionState(connection, snapshot or None)
            )

    def _start_return(self, connection: Any) -> bool:
        """Returns whether the connection only needs releasing."""
        owner = connection._pool
        if owner is not self:
            origin = f"pool {owner.name!r}" if owner else "no pool"
            raise ValueError(f"can't return a connection from {origin} to pool {self.name!r}")
        connection._pool = None
        self._active_count -= 1
        self._usage_seconds += monotonic() - connection._borrow_time
        return not (connection._status or self._reset) and self._default_min_size > 0

    def _close_connection(self, connection: Any) -> Any:
        """Native `close` calls this for a connection that belongs to the pool."""
        if self.close_returns:
            return self.putconn(connection)
        connection.retire()
        return self._resolve(None)

    def _clean_and_release(self, connection: Any) -> Steps[None]:
        try:
            status = TransactionStatus(connection._status)
            if status in (TransactionStatus.UNKNOWN, TransactionStatus.ACTIVE):
                self._counters["returns_bad"] += 1
                return
            if status != TransactionStatus.IDLE:
                logger.warning("rolling back returned connection: %s", connection)
                yield connection.rollback()
            if self._reset:
                yield self._reset(connection)
                _require_idle(connection, "reset", self._reset)
            self._release(connection)
        except Exception as error:
            logger.warning("error resetting a connection of %r: %s", self.name, error)
            connection.retire()
        finally:
            connection._release()

    def _release(self, connection: ConnectionCommon) -> None:
        connection._release()

    def _wait(self, timeout: float) -> Steps[None]:
        self._require_open()
        deadline = monotonic() + timeout
        try:
            if not self._active_count:
                self._release((yield from self._acquire(deadline, timeout)))
            while (stats := self._get_core_stats())["idle"] + stats["borrowed"] < self._min_size:
                self._require_open()
                if monotonic() >= deadline:
                    raise PoolTimeout(f"{stats['idle']} of {self._min_size} connections are open")
                yield self._sleep(_WAIT_POLL_INTERVAL)
        except PoolTimeout as error:
            self._close()
            raise PoolTimeout(f"pool initialization incomplete after {timeout} sec") from error

    def _check_idle_connections(self) -> Steps[None]:
        handle, connections = self._handle, []
        try:
            for _ in range(self._get_core_stats()["idle"]):
                with suppress(Error):
                    connections.append((yield handle and handle.borrow(self.timeout)))
                    yield connections[-1]._run_command("")
        finally:
            for connection in connections:
                connection._release()


class NullPoolCommon(PoolCommon[CT]):
    """Keeps no idle connection, except under a keeper, whose connections serve other processes."""

    _default_min_size = 0

    def _validate_sizes(self, min_size: int, max_size: int | None) -> tuple[int, int]:
        if min_size != 0 or (max_size or 0) < 0:
            raise ValueError(
                f"a null pool needs min_size=0 and max_size >= 0, not {min_size} and {max_size}"
            )
        return 0, max_size or 0

    def _release(self, connection: ConnectionCommon) -> None:
        has_waiters = self._active_count >= self._max_size > 0
        if has_waiters or self._has_keeper:
            connection._release()
        else:
            connection.retire()


def _require_idle(connection: ConnectionCommon, role: str, callback: object) -> None:
    if (status := connection.info.transaction_status) != TransactionStatus.IDLE:
        raise OperationalError(
            f"the {role} function {callback!r} left the connection in status {status.name}"
        )
