"""The built-in dumper and loader classes by Python class and by type, for `AdaptersMap.get_*`.

Statements do not read these tables: the native module selects the same conversions by itself.
"""

from __future__ import annotations

from typing import Any

from .. import _rpool, abc
from ..adapt import Buffer, Dumper, Loader, PyFormat, get_adapters
from ..pq import Format
from . import (
    BUILTIN_TYPES,
    MultirangeInfo,
    RangeInfo,
    TypesRegistry,
    array,
    composite,
    datetime,
    enum,
    json,
    multirange,
    net,
    none,
    numeric,
    range,
    string,
    uuid,
)
from . import bool as boolean
from ._native import NativeDumper, NativeLoader, derive_dumper

_RANGE_PREFIXES = ("", "Int4", "Int8", "Numeric", "Date", "Timestamp", "Timestamptz")
_NUMBER_WRAPPERS = ("Int2", "Int4", "Int8", "IntNumeric", "Oid", "Float4")

# A module, the common prefix of a text and a binary dumper's names, and the classes they serve.
_DUMPER_PAIRS: list[tuple[object, str, str]] = [
    (boolean, "Bool", "builtins.bool numpy.bool numpy.bool_"),
    (numeric, "Int", "builtins.int"),
    (numeric, "Int2", "numpy.int8 numpy.uint8 numpy.int16"),
    (numeric, "Int4", "numpy.uint16 numpy.int32"),
    (numeric, "Int8", "numpy.uint32 numpy.int64 numpy.longlong"),
    (numeric, "IntNumeric", "numpy.uint64 numpy.ulonglong"),
    (numeric, "Float4", "numpy.float16 numpy.float32"),
    (numeric, "Float", "builtins.float numpy.float64 rpool.types.numeric.Float8"),
    (numeric, "Decimal", "decimal.Decimal"),
    (string, "Str", "builtins.str"),
    (string, "Bytes", "builtins.bytes builtins.bytearray builtins.memoryview"),
    (uuid, "UUID", "uuid.UUID"),
    (datetime, "Date", "datetime.date"),
    (datetime, "Time", "datetime.time"),
    (datetime, "Datetime", "datetime.datetime"),
    (datetime, "Timedelta", "datetime.timedelta"),
    (net, "Interface", "ipaddress.IPv4Address ipaddress.IPv6Address"),
    (net, "Network", "ipaddress.IPv4Network ipaddress.IPv6Network"),
    (enum, "Enum", "enum.Enum"),
    (array, "List", "builtins.list"),
    (json, "Json", "rpool.types.json.Json"),
    (json, "Jsonb", "rpool.types.json.Jsonb"),
    *((numeric, name, f"rpool.types.numeric.{name}") for name in _NUMBER_WRAPPERS),
    *((range, f"{name}Range", f"rpool.types.range.{name}Range") for name in _RANGE_PREFIXES),
    *(
        (multirange, f"{name}Multirange", f"rpool.types.multirange.{name}Multirange")
        for name in _RANGE_PREFIXES
    ),
]


def _build_dumper_table(suffix: str) -> dict[str, type[Dumper]]:
    return {
        name: getattr(module, prefix + suffix)
        for module, prefix, names in _DUMPER_PAIRS
        for name in names.split()
    }


_UNTYPED_DUMPERS: dict[str, type[Dumper]] = {
    "builtins.NoneType": none.NoneDumper,
    "builtins.tuple": composite.TupleDumper,
    "builtins.dict": NativeDumper,
}
_TEXT_DUMPERS = _build_dumper_table("Dumper") | {"builtins.str": string.StrDumperUnknown}
DUMPERS = {
    PyFormat.AUTO: _TEXT_DUMPERS | _UNTYPED_DUMPERS,
    PyFormat.TEXT: _TEXT_DUMPERS | _UNTYPED_DUMPERS,
    PyFormat.BINARY: _build_dumper_table("BinaryDumper") | _UNTYPED_DUMPERS,
}


def _index_by_type(base: type[NativeDumper | NativeLoader]) -> dict[tuple[int, Format], Any]:
    """The subclasses of `base` by their type and format. The first one defined takes precedence."""
    modules = (boolean, composite, datetime, json, multirange, net, numeric, range, string, uuid)
    classes: list[Any] = [value for module in modules for value in vars(module).values()]
    return {
        (cls._type_oid, cls.format): cls
        for cls in reversed(classes)
        if isinstance(cls, type) and issubclass(cls, base) and cls._type_oid
    }


def _alias_types(table: dict[tuple[int, Format], Any], name: str, aliases: str) -> None:
    for format in Format:
        for alias in aliases.split():
            cls = table[BUILTIN_TYPES.get_oid(name), format]
            table.setdefault((BUILTIN_TYPES.get_oid(alias), format), cls)


_OID_DUMPERS = _index_by_type(NativeDumper)
_LOADERS = _index_by_type(NativeLoader)
_alias_types(_OID_DUMPERS, "text", "bpchar char")
_alias_types(_LOADERS, "text", "bpchar char name varchar")
_alias_types(_LOADERS, "int8", "int2 int4 oid")
_alias_types(_LOADERS, "float8", "float4")


def _find_container_prefix(oid: int, types: TypesRegistry) -> tuple[object, str] | None:
    match types.get(oid):
        case info if info and info.array_oid == oid:
            return array, "Array"
        case RangeInfo():
            return range, "Range"
        case MultirangeInfo():
            return multirange, "Multirange"
    return None


def find_loader(oid: int, format: Format, types: TypesRegistry) -> type[abc.Loader] | None:
    loader: type[abc.Loader] | None = _LOADERS.get((oid, format))
    if not loader and (container := _find_container_prefix(oid, types)):
        module, prefix = container
        loader = getattr(module, prefix + ("BinaryLoader" if format else "Loader"))
    return loader


class _ContainerBinaryDumper(NativeDumper, binary=True): ...


def find_oid_dumper(oid: int, format: Format, types: TypesRegistry) -> type[abc.Dumper] | None:
    dumper: Any = _OID_DUMPERS.get((oid, format))
    if not dumper and _find_container_prefix(oid, types):
        dumper = _ContainerBinaryDumper if format else NativeDumper
    return derive_dumper(dumper, oid) if dumper else None


class FunctionLoader(Loader):
    """The loader class of a type for which a function is registered."""

    def load(self, data: Buffer) -> Any:
        function: Any = get_adapters(self._context)._conversions.loaders[Format.TEXT][self.oid]
        return function(str(data, self._codec.encoding).encode())


class ConverterDumper(Dumper):
    """The dumper class of a Python class for which a converter is registered."""

    def _convert(self, obj: Any) -> tuple[bytes | None, int]:
        return _rpool.dump(obj, get_adapters(self._context)._conversions) or (None, 0)

    def dump(self, obj: Any) -> Buffer | None:
        text, _ = self._convert(obj)
        return text and text.decode().encode(self._codec.encoding)

    def get_key(self, obj: Any, format: PyFormat) -> abc.DumperKey:
        return self.cls, self._convert(obj)[1]

    def upgrade(self, obj: Any, format: PyFormat) -> Dumper:
        return derive_dumper(ConverterDumper, self._convert(obj)[1])(self.cls, self._context)
