"""A PostgreSQL driver and connection pool, with the interface of PEP 249 and psycopg 3."""

from typing import TYPE_CHECKING

from . import _runtime, conninfo, errors, pq, rows, sql, types
from ._capabilities import Capabilities, capabilities
from ._connection import AsyncConnection, Connection, Notify
from ._connection import ConnectionCommon as BaseConnection
from ._copy import AsyncCopy, Copy
from ._cursor import (
    AsyncClientCursor,
    AsyncCursor,
    AsyncRawCursor,
    ClientCursor,
    ClientCursorMixin,
    Cursor,
    RawCursor,
)
from ._dbapi import (
    BINARY,
    DATETIME,
    NUMBER,
    ROWID,
    STRING,
    Binary,
    Date,
    DateFromTicks,
    Time,
    TimeFromTicks,
    Timestamp,
    TimestampFromTicks,
)
from ._info import ConnectionInfo
from ._object_pool import AsyncObjectPool, ObjectPool
from ._pipeline import AsyncPipeline, Pipeline
from ._pool import AsyncPool, Pool
from ._replacement import replace_psycopg
from ._rpool import VERSION, Column, Lease, metrics
from ._server_cursor import AsyncRawServerCursor, AsyncServerCursor, RawServerCursor, ServerCursor
from ._transaction import AsyncTransaction, IsolationLevel, Rollback, Transaction
from .adapt import adapters
from .errors import (
    DatabaseError,
    DataError,
    Error,
    IntegrityError,
    InterfaceError,
    InternalError,
    NotSupportedError,
    OperationalError,
    PoolClosed,
    PoolTimeout,
    ProgrammingError,
    Warning,
)

if TYPE_CHECKING:
    from ._xid import Xid
else:

    def __getattr__(name: str) -> type:
        if name != "Xid":
            raise AttributeError(f"module 'rpool' has no attribute {name!r}")
        from ._xid import Xid

        return Xid


__version__ = VERSION

apilevel = "2.0"
threadsafety = 2
paramstyle = "pyformat"
connect = Connection.connect

_runtime.install()

__all__ = [
    "BINARY",
    "DATETIME",
    "NUMBER",
    "ROWID",
    "STRING",
    "AsyncClientCursor",
    "AsyncConnection",
    "AsyncCopy",
    "AsyncCursor",
    "AsyncObjectPool",
    "AsyncPipeline",
    "AsyncPool",
    "AsyncRawCursor",
    "AsyncRawServerCursor",
    "AsyncServerCursor",
    "AsyncTransaction",
    "BaseConnection",
    "Binary",
    "Capabilities",
    "ClientCursor",
    "ClientCursorMixin",
    "Column",
    "Connection",
    "ConnectionInfo",
    "Copy",
    "Cursor",
    "DataError",
    "DatabaseError",
    "Date",
    "DateFromTicks",
    "Error",
    "IntegrityError",
    "InterfaceError",
    "InternalError",
    "IsolationLevel",
    "Lease",
    "NotSupportedError",
    "Notify",
    "ObjectPool",
    "OperationalError",
    "Pipeline",
    "Pool",
    "PoolClosed",
    "PoolTimeout",
    "ProgrammingError",
    "RawCursor",
    "RawServerCursor",
    "Rollback",
    "ServerCursor",
    "Time",
    "TimeFromTicks",
    "Timestamp",
    "TimestampFromTicks",
    "Transaction",
    "Warning",
    "Xid",
    "adapters",
    "apilevel",
    "capabilities",
    "connect",
    "conninfo",
    "errors",
    "metrics",
    "paramstyle",
    "pq",
    "replace_psycopg",
    "rows",
    "sql",
    "threadsafety",
    "types",
]
