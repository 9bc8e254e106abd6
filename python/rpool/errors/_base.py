"""The exceptions of PEP 249, and the fields of server errors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ._psycopg_bases import add_psycopg_bases

if TYPE_CHECKING:
    from typing_extensions import Self

    from ..pq import PGresult

_BY_CODE: dict[str, type[Error]] = {}


class _Field:
    def __init__(self, code: str) -> None:
        self._code = code

    def __get__(self, diagnostic: Diagnostic, owner: type) -> str | None:
        return None if diagnostic is None else diagnostic._fields.get(self._code)


class Diagnostic:
    """The fields of a server's error or notice. Those it did not send are `None`."""

    severity = _Field("S")
    severity_nonlocalized = _Field("V")
    sqlstate = _Field("C")
    message_primary = _Field("M")
    message_detail = _Field("D")
    message_hint = _Field("H")
    statement_position = _Field("P")
    internal_position = _Field("p")
    internal_query = _Field("q")
    context = _Field("W")
    schema_name = _Field("s")
    table_name = _Field("t")
    column_name = _Field("c")
    datatype_name = _Field("d")
    constraint_name = _Field("n")
    source_file = _Field("F")
    source_line = _Field("L")
    source_function = _Field("R")

    def __init__(self, fields: Mapping[str, str]) -> None:
        self._fields = fields

    def __repr__(self) -> str:
        return f"<Diagnostic {self.severity} {self.sqlstate}: {self.message_primary!r}>"


class Warning(Exception):
    """Required by PEP 249. rpool never raises it."""

    __module__ = "rpool.errors"


class _Base(Exception):
    """Gives `Error` an instance layout that allows psycopg's `Error` as a second base."""


class Error(_Base):
    """The base of every error that rpool raises."""

    __module__ = "rpool.errors"

    sqlstate: str | None = None
    diag = Diagnostic({})
    pgconn = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        add_psycopg_bases(cls)
        return super().__new__(cls, *args, **kwargs)

    # These must not resolve to psycopg's, which use its private attributes.
    def __init__(self, *args: Any) -> None:
        Exception.__init__(self, *args)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return Exception.__reduce__(self)

    @property
    def pgresult(self) -> PGresult | None:
        from ..pq import PGresult

        return PGresult(error_fields=self.diag._fields) if self.diag._fields else None

    def __init_subclass__(cls, code: str | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith("rpool.errors."):
            cls.__module__ = "rpool.errors"
        if code:
            cls.sqlstate = code
            _BY_CODE[code] = cls


class InterfaceError(Error):
    """A misuse of the driver, such as a closed cursor."""


class DatabaseError(Error):
    """An error that concerns the database."""


class DataError(DatabaseError):
    """A value that is out of range or malformed."""


class OperationalError(DatabaseError):
    """A failure outside the program's control, such as a lost connection or a deadlock."""


class IntegrityError(DatabaseError):
    """A violated constraint."""


class InternalError(DatabaseError):
    """A transaction or cursor in the wrong state, or a fault in the server."""


class ProgrammingError(DatabaseError):
    """Wrong SQL, parameters or options."""


class NotSupportedError(DatabaseError):
    """A feature that the server or the driver lacks."""


class PoolTimeout(OperationalError):
    """`borrow_timeout` expired, or `max_waiting` was reached."""


class TooManyRequests(OperationalError):
    """The `max_waiting` of one of psycopg_pool's classes was reached."""


class ConnectionTimeout(OperationalError):
    """`connect_timeout` expired."""


class CancellationTimeout(OperationalError):
    """Defined by psycopg. rpool never raises it, as `cancel_safe` does not wait."""


class PipelineAborted(OperationalError):
    """The statement was skipped, as an earlier one in its pipeline failed."""


class PoolClosed(OperationalError):
    """The pool's handle has been closed."""


# The class for a SQLSTATE that has no class of its own, by its prefix.
_BASE_CLASSES: dict[type[DatabaseError], str] = {
    OperationalError: "08 27 28 2F 38 39 3B 40 53 54 55 57 58 F H",
    NotSupportedError: "0A",
    ProgrammingError: "10 20 21 26 34 3D 3F 42 44 P",
    DataError: "22",
    IntegrityError: "23",
    InternalError: "24 25 2B 2D X",
}


def lookup(sqlstate: str) -> type[Error]:
    """The class for a SQLSTATE such as `23505`, or a name such as `unique_violation`."""
    if sqlstate.upper() in _BY_CODE:
        return _BY_CODE[sqlstate.upper()]
    for error in _BY_CODE.values():
        if error.__name__.rstrip("_").lower() == sqlstate.replace("_", "").lower():
            return error
    raise KeyError(sqlstate)


def _find_base_class(sqlstate: str) -> type[DatabaseError]:
    found = (
        error
        for error, prefixes in _BASE_CLASSES.items()
        if sqlstate.startswith(tuple(prefixes.split()))
    )
    return next(found, DatabaseError)


def _build_server_error(message: str, fields: Mapping[str, str], fatal: bool) -> Error:
    sqlstate = fields.get("C", "XX000")
    error_class = _BY_CODE.get(sqlstate) or _find_base_class(sqlstate)
    # Callers expect an OperationalError for any failed login or lost connection.
    if fatal and not issubclass(error_class, OperationalError):
        error_class = OperationalError
    error = error_class(message)
    error.sqlstate = sqlstate
    error.diag = Diagnostic(fields)
    return error
