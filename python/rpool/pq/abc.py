"""Views of a connection and a result, with libpq's names and `bytes` values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .. import errors
from .._notify import PGnotify as PGnotify
from ._enums import ConnStatus, ExecStatus, PipelineStatus, TransactionStatus

if TYPE_CHECKING:
    from .._connection import ConnectionCommon
    from .._typing import ColumnFields


class PGresult:
    """`cursor.pgresult`, `error.pgresult`, or the result of `pgconn.exec_`."""

    def __init__(
        self,
        tag: str = "",
        columns: Sequence[ColumnFields] | None = None,
        ntuples: int = 0,
        rows: Sequence[Sequence[bytes | None]] | None = None,
        error_fields: Mapping[str, str] | None = None,
    ) -> None:
        self._columns = columns or ()
        self._rows = rows
        self._error_fields = error_fields or {}
        self.ntuples = ntuples
        self.nfields = len(self._columns)
        self.command_status = tag.encode()
        count = tag.rpartition(" ")[2]
        self.command_tuples = int(count) if count.isdigit() else None
        if error_fields:
            self.status = ExecStatus.FATAL_ERROR
        elif columns is not None:
            self.status = ExecStatus.TUPLES_OK
        else:
            self.status = ExecStatus.COMMAND_OK if tag else ExecStatus.EMPTY_QUERY

    def fname(self, column_number: int) -> bytes | None:
        return self._columns[column_number][0] if 0 <= column_number < self.nfields else None

    def ftable(self, column_number: int) -> int:
        return self._columns[column_number][1]

    def ftype(self, column_number: int) -> int:
        return self._columns[column_number][2]

    def fsize(self, column_number: int) -> int:
        return self._columns[column_number][3]

    def fmod(self, column_number: int) -> int:
        return self._columns[column_number][4]

    def fformat(self, column_number: int) -> int:
        return int(self._columns[column_number][5])

    def get_value(self, row_number: int, column_number: int) -> bytes | None:
        if self._rows is None:
            raise errors.NotSupportedError(
                "a cursor decodes rows as they arrive and keeps no raw values: use pgconn.exec_()"
            )
        return self._rows[row_number][column_number]

    def error_field(self, fieldcode: int) -> bytes | None:
        value = self._error_fields.get(chr(fieldcode))
        return None if value is None else value.encode()

    def get_error_message(self, encoding: str = "utf-8") -> str:
        return self._error_fields.get("M", "")

    @property
    def error_message(self) -> bytes:
        return self.get_error_message().encode()


class _InfoField:
    """An attribute of `connection.info`. With `is_text`, it is converted to `bytes`."""

    def __init__(self, name: str, is_text: bool = False) -> None:
        self._name = name
        self._is_text = is_text

    def __get__(self, pgconn: PGconn | None, owner: type) -> Any:
        if pgconn is None:
            return self
        value = getattr(pgconn._connection.info, self._name)
        return str(value).encode() if self._is_text else value


class PGconn:
    """`connection.pgconn`."""

    db = _InfoField("dbname", is_text=True)
    user = _InfoField("user", is_text=True)
    password = _InfoField("password", is_text=True)
    host = _InfoField("host", is_text=True)
    hostaddr = _InfoField("hostaddr", is_text=True)
    port = _InfoField("port", is_text=True)
    options = _InfoField("options", is_text=True)
    server_version = _InfoField("server_version")
    full_protocol_version = _InfoField("full_protocol_version")
    backend_pid = _InfoField("backend_pid")
    ssl_in_use = _InfoField("ssl_in_use")
    protocol_version = 3
    used_gssapi = False

    def __init__(self, connection: ConnectionCommon) -> None:
        self._connection = connection

    @property
    def status(self) -> ConnStatus:
        return self._connection.info.status

    @property
    def transaction_status(self) -> TransactionStatus:
        return self._connection.info.transaction_status

    @property
    def pipeline_status(self) -> PipelineStatus:
        return self._connection.info.pipeline_status

    @property
    def socket(self) -> int:
        return self._connection.fileno()

    def parameter_status(self, name: bytes) -> bytes | None:
        value = self._connection.info.parameter_status(name.decode())
        return None if value is None else value.encode()

    def finish(self) -> None:
        self._connection.retire()

    def exec_(self, command: bytes) -> PGresult:
        """Run a simple query, with no implicit BEGIN. A server error is returned, not raised."""
        if self.transaction_status == TransactionStatus.ACTIVE or self.pipeline_status:
            raise errors.OperationalError("another command is already in progress")
        try:
            return PGresult(*self._connection._run_raw_query(command))
        except errors.Error as error:
            if error.pgresult is None:
                raise
            return error.pgresult

    def consume_input(self) -> None:
        """Does nothing: `notifies` reads the socket itself."""

    def notifies(self) -> PGnotify | None:
        """The next notification that has arrived. It does not wait."""
        if self.transaction_status == TransactionStatus.ACTIVE:
            return None
        if not (notify := self._connection._poll_notify()):
            return None
        encoding = self._connection.info.encoding
        return PGnotify(
            notify.channel.encode(encoding), notify.pid, notify.payload.encode(encoding)
        )
