"""SQLAlchemy's PostgreSQL dialect, on rpool's connections."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import nullcontext
from itertools import count
from typing import Any, ClassVar

from sqlalchemy.dialects.postgresql.base import PGDialect, PGExecutionContext
from sqlalchemy.engine import URL, Connection
from sqlalchemy.pool import Pool
from sqlalchemy.util import await_only

import rpool

from ..errors import Diagnostic
from ..pq import TransactionStatus
from ..types import TypeInfo
from ..types.hstore import register_hstore
from ..types.json import set_json_dumps, set_json_loads
from ..types.string import TextLoader
from ._asyncio import AdaptedAsyncConnection, AdaptedModule, get_immediate_result
from ._pool import EnginePool, connecting_record
from ._types import COLSPECS

_notices = logging.getLogger("sqlalchemy.dialects.postgresql")
_cursor_numbers = count(1)

_LEVELS = {level.name.replace("_", " "): level for level in rpool.IsolationLevel}


def _log_notice(notice: Diagnostic) -> None:
    _notices.info("%s: %s", notice.severity, notice.message_primary)


class ExecutionContext(PGExecutionContext):
    def create_server_side_cursor(self) -> Any:
        return self._dbapi_connection.cursor(f"sqlalchemy_{next(_cursor_numbers)}")


class Dialect(PGDialect):
    driver = "rpool"
    colspecs = COLSPECS
    execution_ctx_cls = ExecutionContext
    has_terminate = True
    supports_statement_cache = True
    supports_server_side_cursors = True
    supports_sane_multi_rowcount = True

    pool_type: ClassVar[Any] = rpool.Pool

    def __init__(
        self, client_encoding: str | None = None, use_native_hstore: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.client_encoding = client_encoding
        self.use_native_hstore = use_native_hstore
        self.adapters = adapters = rpool.adapters.copy()
        if self._native_inet_types is False:
            adapters.register_loader("inet", TextLoader)
            adapters.register_loader("cidr", TextLoader)
        if self._json_serializer:
            set_json_dumps(self._json_serializer, adapters)
        # It receives bytes, as under psycopg.
        loads: Any = self._json_deserializer
        if loads:
            set_json_loads(loads, adapters)

    @classmethod
    def import_dbapi(cls) -> Any:
        return rpool

    @classmethod
    def get_async_dialect_cls(cls, url: URL) -> type[Dialect]:
        return AsyncDialect

    @classmethod
    def get_pool_class(cls, url: URL) -> type[Pool]:
        return EnginePool

    @classmethod
    def load_provisioning(cls) -> None:
        """SQLAlchemy's own tests call this, to learn how to set up PostgreSQL."""
        PGDialect.load_provisioning()

    def retrieve_dbapi_version(self, dbapi: Any) -> Any:
        # Only SQLAlchemy 2.1 calls this, and only it has this function.
        from sqlalchemy.util import parse_version_string

        return parse_version_string(rpool.__version__)

    def borrow(self, pool: Any, timeout: float | None) -> Any:
        """A DBAPI connection from a pool of `pool_type`."""
        return pool.borrow(timeout)

    def clear_pool(self, pool: Any) -> None:
        pool.clear()

    def get_result(self, result: Any) -> Any:
        """Return the result of an rpool call that never suspends."""
        return result

    def create_connect_args(self, url: URL) -> tuple[list[Any], dict[str, Any]]:
        options = url.translate_connect_args(username="user", database="dbname") | dict(url.query)
        hosts, ports = self._split_multihost_from_url(url)
        if hosts:
            options["host"] = ",".join(host or "" for host in hosts)
        if hosts and ports and any(ports):
            options["port"] = ",".join(str(port or "") for port in ports)
        if self.client_encoding:
            options["client_encoding"] = self.client_encoding
        return [], options | {"context": self.adapters}

    def connect(self, *args: Any, **options: Any) -> Any:
        record = connecting_record.get()
        if record and record.pool._dialect is self and not record.handle:
            return record.connect(args, options)
        # Another pool class sets the limit. rpool's default would starve a larger one.
        return self.loaded_dbapi.connect(*args, **{"max_size": "unlimited"} | options)

    def on_connect(self) -> Callable[[Any], None]:
        return lambda connection: connection.add_notice_handler(_log_notice)

    def initialize(self, connection: Connection) -> None:
        record = connecting_record.get()
        with record.recorder.paused() if record and record.recorder else nullcontext():
            super().initialize(connection)
        driver_connection = connection.connection.driver_connection
        if self.use_native_hstore and (hstore := self._find_type(driver_connection, "hstore")):
            register_hstore(hstore, self.adapters)
            register_hstore(hstore, driver_connection)

    def _find_type(self, connection: Any, name: str) -> Any:
        return TypeInfo.fetch(connection, name)

    def do_terminate(self, dbapi_connection: Any) -> None:
        dbapi_connection.retire()

    def do_ping(self, dbapi_connection: Any) -> bool:
        dbapi_connection._run_command(";")
        return True

    def is_disconnect(self, e: Exception, connection: Any, cursor: Any) -> bool:
        return isinstance(e, rpool.Error) and connection is not None and connection.closed

    def get_isolation_level_values(self, dbapi_conn: Any) -> Any:
        return ("AUTOCOMMIT", *_LEVELS)

    def get_isolation_level(self, dbapi_connection: Any) -> Any:
        was_idle = _is_idle(dbapi_connection)
        level = super().get_isolation_level(dbapi_connection)
        if was_idle:
            dbapi_connection.rollback()
        return level

    def set_isolation_level(self, dbapi_connection: Any, level: str) -> None:
        dbapi_connection.autocommit = level == "AUTOCOMMIT"
        dbapi_connection.isolation_level = None if level == "AUTOCOMMIT" else _LEVELS[level]

    def detect_autocommit_setting(self, dbapi_conn: Any) -> bool:
        return bool(dbapi_conn.autocommit)

    def get_readonly(self, connection: Any) -> Any:
        return connection.read_only

    def set_readonly(self, connection: Any, value: bool) -> None:
        connection.read_only = value

    def get_deferrable(self, connection: Any) -> Any:
        return connection.deferrable

    def set_deferrable(self, connection: Any, value: bool) -> None:
        connection.deferrable = value

    def do_begin_twophase(self, connection: Connection, xid: Any) -> None:
        connection.connection.tpc_begin(xid)

    def do_prepare_twophase(self, connection: Connection, xid: Any) -> None:
        connection.connection.tpc_prepare()

    def do_commit_twophase(
        self, connection: Connection, xid: Any, is_prepared: bool = True, recover: bool = False
    ) -> None:
        connection.connection.tpc_commit(_prepare_recovery(connection, xid) if recover else None)

    def do_rollback_twophase(
        self, connection: Connection, xid: Any, is_prepared: bool = True, recover: bool = False
    ) -> None:
        connection.connection.tpc_rollback(_prepare_recovery(connection, xid) if recover else None)

    def do_recover_twophase(self, connection: Connection) -> list[Any]:
        return [str(xid) for xid in connection.connection.tpc_recover()]


class AsyncDialect(Dialect):
    is_async = True
    supports_statement_cache = True

    pool_type = rpool.AsyncPool

    @classmethod
    def import_dbapi(cls) -> Any:
        return AdaptedModule()

    def borrow(self, pool: Any, timeout: float | None) -> Any:
        return AdaptedAsyncConnection(await_only(pool.borrow(timeout)))

    def clear_pool(self, pool: Any) -> None:
        await_only(pool.clear())

    def get_result(self, result: Any) -> Any:
        return get_immediate_result(result)

    def get_driver_connection(self, connection: Any) -> Any:
        return connection._connection

    def _find_type(self, connection: Any, name: str) -> Any:
        return await_only(super()._find_type(connection, name))


def _is_idle(connection: Any) -> bool:
    return bool(connection.info.transaction_status == TransactionStatus.IDLE)


def _prepare_recovery(connection: Connection, xid: Any) -> Any:
    """A prepared transaction can only be ended from outside any other."""
    connection.connection.rollback()
    return xid
