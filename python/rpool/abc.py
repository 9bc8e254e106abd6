"""The protocols and type aliases of the adaptation interface."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from .pq import Format

if TYPE_CHECKING:
    from ._adapters_map import AdaptersMap
    from .sql import Composable

Buffer: TypeAlias = bytes | bytearray | memoryview
Query: TypeAlias = "str | bytes | Composable"
QueryNoTemplate: TypeAlias = Query
Params: TypeAlias = Sequence[Any] | Mapping[str, Any]
ConnParam: TypeAlias = str | int | None
ConnDict: TypeAlias = dict[str, ConnParam]
ConnMapping: TypeAlias = Mapping[str, ConnParam]
DumperKey: TypeAlias = "type | tuple[DumperKey | int, ...]"
DumpFunc: TypeAlias = Callable[[Any], Buffer | None]
LoadFunc: TypeAlias = Callable[[Buffer], Any]


class PyFormat(str, Enum):
    """The format that a placeholder requests: `%s`, `%t` or `%b`."""

    AUTO = "s"
    TEXT = "t"
    BINARY = "b"

    __str__ = str.__str__

    @classmethod
    def from_pq(cls, fmt: Format | int) -> PyFormat:
        return cls.BINARY if Format(fmt) else cls.TEXT

    @classmethod
    def as_pq(cls, fmt: PyFormat) -> Format:
        return {cls.TEXT: Format.TEXT, cls.BINARY: Format.BINARY}[fmt]


class AdaptContext(Protocol):
    """A pool, a connection, a cursor, a `Transformer` or an `AdaptersMap`."""

    @property
    def adapters(self) -> AdaptersMap: ...


class Dumper(Protocol):
    """What `register_dumper` requires of a class. `adapt.Dumper` implements all but `dump`."""

    format: Format
    oid: int

    def __init__(self, cls: type, context: AdaptContext | None = None) -> None: ...
    def dump(self, obj: Any) -> Buffer | None: ...
    def quote(self, obj: Any) -> Buffer: ...
    def get_key(self, obj: Any, format: PyFormat) -> DumperKey: ...
    def upgrade(self, obj: Any, format: PyFormat) -> Dumper: ...


class Loader(Protocol):
    """What `register_loader` requires of a class."""

    format: Format

    def __init__(self, oid: int, context: AdaptContext | None = None) -> None: ...
    def load(self, data: bytes) -> Any: ...


class Transformer(AdaptContext, Protocol):
    """The context that dumpers and loaders are created with."""

    def as_literal(self, obj: Any) -> bytes: ...
    def get_dumper(self, obj: Any, format: PyFormat) -> Dumper: ...
    def get_loader(self, oid: int, format: Format) -> Loader: ...
