"""The bases of the built-in dumper and loader classes, which call the native conversions.

A statement uses these classes only if the user registers them or a subclass.
"""

from __future__ import annotations

import re
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from .._rpool import HSTORE_PSEUDO_OID, ValueDecoder
from ..adapt import Dumper, Loader
from ..pq import Format
from . import BUILTIN_TYPES

if TYPE_CHECKING:
    from ..abc import Buffer, DumperKey, PyFormat

_NUMBER = re.compile(rb"-?\d[\d.eE+-]*")


def _get_type_oid(type_name: str) -> int:
    return HSTORE_PSEUDO_OID if type_name == "hstore" else BUILTIN_TYPES.get_oid(type_name)


class NativeLoader(Loader):
    """Reads the type that the class keyword `type_name` names, or else the type of its `oid`."""

    _type_oid: ClassVar[int] = 0

    def __init_subclass__(cls, type_name: str = "", binary: bool = False, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if type_name:
            cls._type_oid = _get_type_oid(type_name)
        if binary:
            cls.format = Format.BINARY
        is_unmodified = cls.load is NativeLoader.load and cls.__init__ is NativeLoader.__init__
        cls._native_oid = cls._type_oid if is_unmodified else 0

    @cached_property
    def _decoder(self) -> ValueDecoder:
        return self._codec.create_decoder(self._type_oid or self.oid)

    def load(self, data: Buffer) -> Any:
        return self._decoder.decode(data)


class NativeDumper(Dumper):
    """Writes the type that the class keyword `type_name` names, or else the type of its `oid`."""

    # A subclass that only changes `oid` still writes this type's format.
    _type_oid = 0

    def __init_subclass__(cls, type_name: str = "", binary: bool = False, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if type_name:
            cls._type_oid = _get_type_oid(type_name)
            cls.oid = 0 if type_name == "hstore" else cls._type_oid
        if binary:
            cls.format = Format.BINARY

    def _prepare(self, obj: Any) -> Any:
        return obj

    def dump(self, obj: Any) -> Buffer | None:
        return self._codec.dump(self._prepare(obj), self._type_oid or self.oid)


class InferringDumper(NativeDumper):
    """Upgrades to the type that rpool selects for the value, unless a subclass sets `oid`."""

    def get_key(self, obj: Any, format: PyFormat) -> DumperKey:
        if self.oid != self._type_oid:
            return self.cls
        return self.cls, self._codec.infer_oid(self._prepare(obj))

    def upgrade(self, obj: Any, format: PyFormat) -> Dumper:
        if self.oid != self._type_oid:
            return self
        dumper = object.__new__(type(self))
        vars(dumper).update(vars(self))
        dumper.oid = dumper._type_oid = self._codec.infer_oid(self._prepare(obj))
        if not dumper.oid:
            # The server infers a type only from text.
            dumper.format = Format.TEXT
            vars(dumper).pop("_codec", None)
        return dumper


class NumberDumper(NativeDumper):
    def quote(self, obj: Any) -> Buffer:
        if (text := self.dump(obj)) is None:
            return b"NULL"
        if _NUMBER.fullmatch(text):
            # After a minus in the SQL, the sign would start a comment.
            return b" " + text if text[:1] == b"-" else text
        info = BUILTIN_TYPES.get(self.oid)
        return self._codec.quote(text) + (b"::" + info.name.encode() if info else b"")


@cache
def derive_dumper(base: type[Dumper], oid: int) -> type[Dumper]:
    """A subclass for the type `oid`. Cached, as registration is often repeated for each borrow."""
    if base.oid == oid:
        return base
    return type(base.__name__.removeprefix("Base"), (base,), {"oid": oid})
