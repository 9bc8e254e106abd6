"""The type objects and constructors of PEP 249."""

import datetime

from .adapt import adapters


class TypeFamily:
    """Equal to the `type_code` of any column of its types."""

    def __init__(self, name: str, types: str) -> None:
        self._name = name
        self._oids = frozenset(map(adapters.types.get_oid, types.split()))

    def __eq__(self, other: object) -> bool:
        return other in self._oids if isinstance(other, int) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._name)

    def __repr__(self) -> str:
        return f"rpool.{self._name}"


BINARY = TypeFamily("BINARY", "bytea")
DATETIME = TypeFamily("DATETIME", "date time timetz timestamp timestamptz interval")
NUMBER = TypeFamily("NUMBER", "int2 int4 int8 float4 float8 numeric")
ROWID = TypeFamily("ROWID", "oid")
STRING = TypeFamily("STRING", "text varchar bpchar")

Date = datetime.date
Time = datetime.time
Timestamp = datetime.datetime


def Binary(data: bytes | bytearray | memoryview) -> bytes:
    return data if isinstance(data, bytes) else memoryview(data).tobytes()


def TimestampFromTicks(ticks: float) -> datetime.datetime:
    return datetime.datetime.fromtimestamp(ticks, datetime.timezone.utc).astimezone()


def DateFromTicks(ticks: float) -> datetime.date:
    return TimestampFromTicks(ticks).date()


def TimeFromTicks(ticks: float) -> datetime.time:
    return TimestampFromTicks(ticks).time()
