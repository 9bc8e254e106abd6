"""Parsing and building connection strings. They may include the pool's options."""

from __future__ import annotations

import os
import re
from typing import TypeAlias

from . import _rpool
from .errors import ProgrammingError

__all__ = ["conninfo_to_dict", "make_conninfo", "timeout_from_conninfo"]

ConnParam: TypeAlias = str | int | None
ConnDict: TypeAlias = dict[str, ConnParam]

_DEFAULT_CONNECT_TIMEOUT = 130


def conninfo_to_dict(conninfo: str = "", **kwargs: ConnParam) -> ConnDict:
    """The keywords of a string or URL, overridden by those of `kwargs` that are not `None`."""
    overrides = {key: value for key, value in kwargs.items() if value is not None}
    return {**dict(_rpool.parse_conninfo(conninfo)), **overrides}


def make_conninfo(conninfo: str = "", **kwargs: ConnParam) -> str:
    """Merge `kwargs` into `conninfo`. An invalid string or keyword raises `ProgrammingError`."""
    if kwargs:
        pairs = conninfo_to_dict(conninfo, **kwargs).items()
        conninfo = " ".join(f"{key}={_quote_value(str(value))}" for key, value in pairs)
    _rpool.parse_conninfo(conninfo)
    return conninfo


def timeout_from_conninfo(params: ConnDict) -> int:
    """The seconds that psycopg allows a login with these keywords."""
    value = params.get("connect_timeout", os.environ.get("PGCONNECT_TIMEOUT"))
    try:
        timeout = 0 if value is None else int(float(value))
    except ValueError:
        raise ProgrammingError(f"bad value for connect_timeout: {value!r}") from None
    return max(timeout, 2) if timeout > 0 else _DEFAULT_CONNECT_TIMEOUT


def _quote_value(value: str) -> str:
    escaped = re.sub(r"[\\']", r"\\\g<0>", value)
    return escaped if re.fullmatch(r"[^\s;]+", value) else f"'{escaped}'"
