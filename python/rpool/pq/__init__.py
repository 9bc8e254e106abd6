"""What libraries read from psycopg's libpq wrapper. rpool does not use libpq."""

from ._enums import (
    ConnStatus,
    DiagnosticField,
    ExecStatus,
    Format,
    PipelineStatus,
    TransactionStatus,
)
from .abc import PGconn, PGnotify, PGresult

__all__ = [
    "ConnStatus",
    "DiagnosticField",
    "ExecStatus",
    "Format",
    "PGconn",
    "PGnotify",
    "PGresult",
    "PipelineStatus",
    "TransactionStatus",
    "version",
    "version_pretty",
]

__impl__ = "rpool"
__build_version__ = 170000


def version() -> int:
    """The version of libpq whose features rpool has."""
    return __build_version__


def version_pretty(version: int) -> str:
    """Format a version number: 150004 is `15.4`, and 90610 is `9.6.10`."""
    major, minor, patch = version // 10000, version // 100 % 100, version % 100
    return f"{major}.{patch}" if major >= 10 and not minor else f"{major}.{minor}.{patch}"
