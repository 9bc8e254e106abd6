"""Converting between Python objects and composite types."""

from __future__ import annotations

import keyword
import re
from collections import namedtuple
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any, ClassVar

from .._rpool import ValueDecoder
from ..adapt import AdaptContext, Buffer, Dumper, Loader, get_adapters
from ..pq import Format
from . import TypeInfo
from ._native import NativeLoader

_FIELDS = (
    "ARRAY(SELECT {} FROM pg_catalog.pg_attribute"
    " WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped ORDER BY attnum)"
)


class CompositeInfo(TypeInfo):
    """A composite type. `register_composite` sets `python_type` if its factory is a class."""

    _columns: ClassVar[dict[str, str]] = {
        "field_names": _FIELDS.format("attname"),
        "field_types": _FIELDS.format("atttypid"),
    }

    def __init__(
        self,
        name: str,
        oid: int,
        array_oid: int,
        *,
        regtype: str = "",
        field_names: Sequence[str],
        field_types: Sequence[int],
    ) -> None:
        super().__init__(name, oid, array_oid, regtype=regtype)
        self.field_names = tuple(field_names)
        self.field_types = tuple(field_types)
        self.python_type: type | None = None


ObjectMaker = Callable[[Sequence[Any], CompositeInfo], Any]
SequenceMaker = Callable[[Any, CompositeInfo], Sequence[Any]]


class TupleDumper(Dumper):
    """Sends a sequence as a record."""

    _field_types: Sequence[int] = ()

    def _get_fields(self, obj: Any) -> Any:
        return obj

    def dump(self, obj: Any) -> Buffer | None:
        return self._codec.dump_record(self._get_fields(obj), self._field_types)


class TupleBinaryDumper(TupleDumper):
    """The binary format holds the fields' types, so only a registered type has this dumper."""

    format = Format.BINARY


class RecordLoader(NativeLoader, type_name="record"): ...


class RecordBinaryLoader(NativeLoader, type_name="record", binary=True): ...


class _CompositeLoader(Loader):
    _field_types: Sequence[int]
    _create_object: Callable[[tuple[Any, ...]], Any]

    @cached_property
    def _decoder(self) -> ValueDecoder:
        return self._codec.create_decoder(self.oid, self._field_types)

    def load(self, data: Buffer) -> Any:
        return self._create_object(self._decoder.decode(data))


def register_composite(
    info: CompositeInfo,
    context: AdaptContext | None = None,
    factory: Callable[..., Any] | None = None,
    *,
    make_object: ObjectMaker | None = None,
    make_sequence: SequenceMaker | None = None,
) -> None:
    """Read a composite type as `factory(*fields)`, by default a named tuple.

    If `factory` is a class, its instances are sent as this type. `make_object(fields, info)`
    replaces the call of `factory`, and `make_sequence(obj, info)` returns an instance's fields.
    """
    if not info:
        raise TypeError("info is None: does the composite type exist?")
    factory = factory or _create_named_tuple(info.name, info.field_names)
    if make_sequence and not isinstance(factory, type):
        raise TypeError("make_sequence needs a factory that is a class")
    info.register(context)
    adapters = get_adapters(context)
    for dumper, loader in _create_adapters(info, factory, make_object, make_sequence):
        adapters.register_loader(info.oid, loader)
        if isinstance(factory, type):
            adapters.register_dumper(factory, dumper)
            info.python_type = factory


# Cached, as registration is often repeated for each borrow.
@lru_cache(maxsize=512)
def _create_adapters(
    info: CompositeInfo,
    factory: Callable[..., Any],
    make_object: ObjectMaker | None,
    make_sequence: SequenceMaker | None,
) -> list[tuple[type[Dumper], type[Loader]]]:
    def create_object(self: Loader, fields: tuple[Any, ...]) -> Any:
        return make_object(fields, info) if make_object else factory(*fields)

    def get_fields(self: Dumper, obj: Any) -> Any:
        return make_sequence(obj, info) if make_sequence else obj

    dumping = {"oid": info.oid, "_field_types": info.field_types, "_get_fields": get_fields}
    loading = {"_field_types": info.field_types, "_create_object": create_object}
    return [
        (
            type("CompositeDumper", (base,), dumping),
            type("CompositeLoader", (_CompositeLoader,), loading | {"format": base.format}),
        )
        for base in (TupleBinaryDumper, TupleDumper)
    ]


@lru_cache(maxsize=512)
def _create_named_tuple(name: str, field_names: tuple[str, ...]) -> type:
    return namedtuple(_to_identifier(name), map(_to_identifier, field_names), rename=True)


def _to_identifier(name: str) -> str:
    name = re.sub(r"\W", "_", name)
    if keyword.iskeyword(name):
        return f"{name}_"
    return name if name[0].isalpha() else f"f{name}"
