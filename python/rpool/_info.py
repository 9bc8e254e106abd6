"""Connection attributes that need no round trip."""

from __future__ import annotations

import os
from datetime import tzinfo
from typing import TYPE_CHECKING

from . import _settings
from .conninfo import conninfo_to_dict, make_conninfo
from .pq import ConnStatus, PipelineStatus, TransactionStatus

if TYPE_CHECKING:
    from ._connection import ConnectionCommon

_SECRET_KEYWORDS = ("password", "sslpassword")
_VARIABLES = {
    "application_name": "PGAPPNAME",
    "options": "PGOPTIONS",
    "password": "PGPASSWORD",
    "sslmode": "PGSSLMODE",
}


class ConnectionInfo:
    """`connection.info`."""

    vendor = "PostgreSQL"

    def __init__(self, connection: ConnectionCommon) -> None:
        self._connection = connection

    @property
    def host(self) -> str:
        return self._connection._get_identity()[0]

    @property
    def port(self) -> int:
        return self._connection._get_identity()[1]

    @property
    def dbname(self) -> str:
        return self._connection._get_identity()[2]

    @property
    def user(self) -> str:
        return self._connection._get_identity()[3]

    @property
    def server_version(self) -> int:
        """Such as 150004 for 15.4."""
        return self._connection._get_identity()[4]

    @property
    def ssl_in_use(self) -> bool:
        return self._connection._get_identity()[5]

    @property
    def hostaddr(self) -> str:
        """The server's IP address. Empty for a Unix socket, and for TLS through a keeper."""
        import socket

        with socket.socket(fileno=os.dup(self._connection.fileno())) as duplicate:
            return "" if duplicate.family == socket.AF_UNIX else str(duplicate.getpeername()[0])

    @property
    def password(self) -> str:
        """Empty if it came from a file or a function."""
        return self._get_keywords().get("password", "")

    @property
    def options(self) -> str:
        return self._get_keywords().get("options", "")

    @property
    def full_protocol_version(self) -> int:
        return 30000

    @property
    def dsn(self) -> str:
        return make_conninfo("", **self.get_parameters())

    def get_parameters(self) -> dict[str, str]:
        """The connection's keywords, without passwords."""
        keywords = self._get_keywords()
        return {name: value for name, value in keywords.items() if name not in _SECRET_KEYWORDS}

    def _get_keywords(self) -> dict[str, str]:
        conninfo, overrides = self._connection._source
        keywords = (
            {name: os.environ[key] for name, key in _VARIABLES.items() if key in os.environ}
            | conninfo_to_dict(conninfo, **dict(overrides))
            | {name: getattr(self, name) for name in ("host", "port", "dbname", "user")}
        )
        return {name: str(value) for name, value in keywords.items()}

    @property
    def pipeline_status(self) -> PipelineStatus:
        pipeline = self._connection._pipeline
        return PipelineStatus.OFF if pipeline is None else PipelineStatus(pipeline.status)

    @property
    def backend_pid(self) -> int:
        return self._connection._backend_pid

    @property
    def status(self) -> ConnStatus:
        return ConnStatus.BAD if self._connection.closed else ConnStatus.OK

    @property
    def transaction_status(self) -> TransactionStatus:
        return TransactionStatus(self._connection._status)

    def parameter_status(self, param_name: str) -> str | None:
        """A setting that the server reports, such as `TimeZone`."""
        return self._connection._get_parameter(param_name)

    @property
    def encoding(self) -> str:
        """Python's name for the client encoding."""
        return _settings.get_codec(self.parameter_status("client_encoding") or "UTF8")

    @property
    def timezone(self) -> tzinfo:
        return _settings.get_time_zone(self.parameter_status("TimeZone") or "UTC")
