"""Converting between a Python `Enum` and a PostgreSQL enum."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from functools import cached_property, lru_cache
from typing import Any, ClassVar

from ..adapt import AdaptContext, Buffer, Dumper, Loader, get_adapters
from ..errors import DataError
from ..pq import Format
from . import TypeInfo
from ._native import NativeDumper

EnumMapping = Mapping[Any, str] | Iterable[tuple[Any, str]] | None


class EnumInfo(TypeInfo):
    """An enum type. `register_enum` sets `enum` to its Python class."""

    _columns: ClassVar[dict[str, str]] = {
        "labels": "ARRAY(SELECT enumlabel FROM pg_catalog.pg_enum"
        " WHERE enumtypid = t.oid ORDER BY enumsortorder)"
    }

    def __init__(
        self, name: str, oid: int, array_oid: int, labels: Sequence[str], *, regtype: str = ""
    ) -> None:
        super().__init__(name, oid, array_oid, regtype=regtype)
        self.labels = labels
        self.enum: type[Enum] | None = None


class EnumDumper(NativeDumper):
    """Sends a member's name, untyped."""


class EnumBinaryDumper(NativeDumper, type_name="text", binary=True): ...


class _RegisteredEnumDumper(Dumper):
    labels: ClassVar[dict[Enum, str]]

    def dump(self, obj: Enum) -> Buffer | None:
        if obj not in self.labels:
            raise DataError(f"{obj!r} is not a member of the registered enum")
        return self.labels[obj].encode(self._codec.encoding)


class _RegisteredEnumLoader(Loader):
    enum: ClassVar[type[Enum]]
    members: ClassVar[dict[str, Enum]]

    @cached_property
    def _encoding(self) -> str:
        return self._codec.encoding

    def load(self, data: Buffer) -> Enum:
        label = str(data, self._encoding)
        if label not in self.members:
            raise DataError(f"the enum {self.enum.__qualname__} has no member for {label!r}")
        return self.members[label]


def register_enum(
    info: EnumInfo,
    context: AdaptContext | None = None,
    enum: type[Enum] | None = None,
    *,
    mapping: EnumMapping = None,
) -> None:
    """Convert between `enum`'s members and the labels of the same name, or those in `mapping`.

    Without `enum`, a class is created from the labels.
    """
    if not info:
        raise TypeError("info is None: does the enum type exist?")
    info.enum = enum = enum or _create_enum(info.name, tuple(info.labels))
    info.register(context)
    pairs = mapping.items() if isinstance(mapping, Mapping) else mapping or ()
    adapters = get_adapters(context)
    for dumper, loader in _create_adapters(info.oid, enum, tuple(map(tuple, pairs))):
        adapters.register_dumper(enum, dumper)
        adapters.register_loader(info.oid, loader)


# Cached, as registration is often repeated for each borrow.
@lru_cache(maxsize=512)
def _create_enum(name: str, labels: tuple[str, ...]) -> Any:
    return Enum(name.title(), labels, module=__name__)


@lru_cache(maxsize=512)
def _create_adapters(
    oid: int, enum: type[Enum], pairs: tuple[tuple[Enum, str], ...]
) -> list[tuple[type[Dumper], type[Loader]]]:
    dumping = {"oid": oid, "labels": {member: member.name for member in enum} | dict(pairs)}
    members = dict(enum.__members__) | {label: member for member, label in pairs}
    loading = {"enum": enum, "members": members}
    return [
        (
            type(f"{enum.__name__}Dumper", (_RegisteredEnumDumper,), dumping | {"format": format}),
            type(f"{enum.__name__}Loader", (_RegisteredEnumLoader,), loading | {"format": format}),
        )
        for format in (Format.BINARY, Format.TEXT)
    ]
