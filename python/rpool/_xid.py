"""The id of a two-phase transaction. It is imported at first use, as `dataclasses` loads slowly."""

from __future__ import annotations

import re
from base64 import b64decode, b64encode
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any


@dataclass(frozen=True)
class Xid:
    """A transaction's id: an XA triple, or any string as `gtrid` alone."""

    format_id: int | None
    gtrid: str
    bqual: str | None
    prepared: datetime | None = None
    owner: str | None = None
    database: str | None = None

    @classmethod
    def from_parts(cls, format_id: int | None, gtrid: str, bqual: str | None) -> Xid:
        if (format_id is None) != (bqual is None):
            raise TypeError("format_id and bqual go together")
        if format_id is not None and not 0 <= format_id < 2**31:
            raise ValueError("format_id must be a non-negative 32-bit integer")
        return cls(format_id, gtrid, bqual)

    @classmethod
    def from_string(cls, s: str, *details: Any) -> Xid:
        """Read the form that psycopg and the JDBC driver also write. `details` follow `bqual`."""
        if parts := re.fullmatch(r"(\d+)_([^_]*)_([^_]*)", s):
            try:
                gtrid, bqual = (b64decode(part).decode() for part in parts.group(2, 3))
                xid = cls(int(parts[1]), gtrid, bqual, *details)
            except ValueError:
                pass
            else:
                if str(xid) == s:
                    return xid
        return cls(None, s, None, *details)

    def __str__(self) -> str:
        if self.format_id is None or self.bqual is None:
            return self.gtrid
        gtrid, bqual = (b64encode(part.encode()).decode() for part in (self.gtrid, self.bqual))
        return f"{self.format_id}_{gtrid}_{bqual}"

    def __iter__(self) -> Iterator[int | str | None]:
        return iter((self.format_id, self.gtrid, self.bqual))

    def __len__(self) -> int:
        return 3

    def __getitem__(self, index: int) -> int | str | None:
        return (self.format_id, self.gtrid, self.bqual)[index]
