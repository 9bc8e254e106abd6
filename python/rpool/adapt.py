"""User-defined conversions between Python's values and PostgreSQL's."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

from . import _rpool, abc
from ._adapters_map import BUILTIN_CONVERSIONS, AdaptersMap, adapters, get_adapters
from ._rpool import Typed
from .abc import AdaptContext, Buffer, DumperKey, PyFormat
from .errors import ProgrammingError
from .pq import Format

__all__ = [
    "AdaptContext",
    "AdaptersMap",
    "Buffer",
    "Dumper",
    "Loader",
    "PyFormat",
    "RecursiveDumper",
    "RecursiveLoader",
    "Transformer",
    "Typed",
    "adapters",
    "dump",
    "get_adapters",
    "load",
]


class _Adapter:
    format = Format.TEXT
    connection: Any = None
    _context: AdaptContext | None = None

    def _set_context(self, context: AdaptContext | None) -> None:
        self._context = context
        self.connection = _get_connection(context)

    @cached_property
    def _codec(self) -> _rpool.Codec:
        conversions = get_adapters(self._context)._conversions
        return _rpool.Codec(conversions, self.connection, self.format == Format.BINARY)


class Loader(_Adapter):
    """Reads one PostgreSQL type. Text is in the connection's client encoding."""

    _native_oid: ClassVar[int] = 0
    """If not 0, results are decoded natively as this type, and the class is not instantiated."""

    def __init__(self, oid: int, context: AdaptContext | None = None) -> None:
        self.oid = oid
        self._set_context(context)

    def load(self, data: bytes) -> Any:
        raise NotImplementedError


class Dumper(_Adapter):
    """Writes one Python class. Text is in the connection's client encoding."""

    oid = 0
    """The type that values are sent as. With 0, the server infers it."""

    def __init__(self, cls: type, context: AdaptContext | None = None) -> None:
        self.cls = cls
        self._set_context(context)

    def __repr__(self) -> str:
        return f"<{type(self).__module__}.{type(self).__qualname__} (oid={self.oid})>"

    def dump(self, obj: Any) -> Buffer | None:
        """The value in this dumper's format, or `None` for NULL."""
        raise NotImplementedError

    def quote(self, obj: Any) -> Buffer:
        """The value as an SQL literal, without a cast."""
        text = self.dump(obj)
        return b"NULL" if text is None else self._codec.quote(text)

    def get_key(self, obj: Any, format: PyFormat) -> DumperKey:
        """If this differs from `cls`, `upgrade` selects the dumper for all values with this key."""
        return self.cls

    def upgrade(self, obj: Any, format: PyFormat) -> abc.Dumper:
        return self


class RecursiveLoader(Loader):
    """A loader that reads the parts of a value through `self._tx`, a `Transformer`."""

    def __init__(self, oid: int, context: AdaptContext | None = None) -> None:
        super().__init__(oid, context)
        self._tx = Transformer.from_context(context)


class RecursiveDumper(Dumper):
    """A dumper that writes the parts of a value through `self._tx`, a `Transformer`."""

    def __init__(self, cls: type, context: AdaptContext | None = None) -> None:
        super().__init__(cls, context)
        self._tx = Transformer.from_context(context)


class Transformer:
    """Creates the dumpers and loaders of a context, and caches them."""

    types: tuple[int, ...] | None = None
    """The OIDs from the last `dump_sequence` or `set_dumper_types`."""
    formats: list[Format] | None = None

    _row_dumpers: list[abc.Dumper] | None = None
    _row_loaders: Sequence[abc.Loader] = ()

    def __init__(self, context: AdaptContext | None = None) -> None:
        self.adapters = get_adapters(context)
        self.connection: Any = _get_connection(context)
        self._dumpers: dict[tuple[Any, str], abc.Dumper] = {}
        self._loaders: dict[tuple[int, int], abc.Loader] = {}

    @classmethod
    def from_context(cls, context: AdaptContext | None) -> Transformer:
        return context if isinstance(context, Transformer) else cls(context)

    @property
    def encoding(self) -> str:
        return _rpool.Codec(BUILTIN_CONVERSIONS, self.connection, False).encoding

    def get_dumper(self, obj: Any, format: PyFormat) -> abc.Dumper:
        cls, format = type(obj), _PY_FORMATS[format]
        dumper = self._dumpers.get((cls, format))
        if dumper is None:
            dumper = self._dumpers[cls, format] = self.adapters.get_dumper(cls, format)(cls, self)
        key = dumper.get_key(obj, format)
        if key is cls:
            return dumper
        if (key, format) not in self._dumpers:
            self._dumpers[key, format] = dumper.upgrade(obj, format)
        return self._dumpers[key, format]

    def get_loader(self, oid: int, format: Format) -> abc.Loader:
        """A type without a loader is read as `str` in text format, and as `bytes` in binary."""
        from .types.string import ByteaBinaryLoader, TextLoader

        fallback = ByteaBinaryLoader if format else TextLoader
        return self._instantiate_loader(self.adapters.get_loader(oid, format) or fallback, oid)

    def _instantiate_loader(self, cls: type[abc.Loader], oid: int) -> abc.Loader:
        if (oid, cls.format) not in self._loaders:
            self._loaders[oid, cls.format] = cls(oid, self)
        return self._loaders[oid, cls.format]

    def _get_dumper_by_oid(self, oid: int, format: int) -> abc.Dumper:
        key = (oid, PyFormat.from_pq(format))
        if key not in self._dumpers:
            cls = self.adapters.get_dumper_by_oid(oid, Format(format))
            self._dumpers[key] = cls(type(None), self)
            self._dumpers[key].oid = oid
        return self._dumpers[key]

    def as_literal(self, obj: Any) -> bytes:
        literal = _rpool.quote_literal(obj, self.adapters._conversions, self.connection)
        return literal.encode(self.encoding)

    def set_dumper_types(self, types: Sequence[int], format: Format) -> None:
        """Make `dump_sequence` select dumpers by these OIDs instead of by class."""
        self._row_dumpers = [self._get_dumper_by_oid(oid, format) for oid in types]
        self.types, self.formats = tuple(types), [format] * len(types)

    def set_loader_types(self, types: Sequence[int], format: Format) -> None:
        self._row_loaders = [self.get_loader(oid, format) for oid in types]

    def dump_sequence(
        self, params: Sequence[Any], formats: Sequence[PyFormat]
    ) -> list[Buffer | None]:
        dumpers = self._row_dumpers
        if dumpers is None:
            dumpers = list(map(self.get_dumper, params, formats))
            self.types = tuple(dumper.oid for dumper in dumpers)
            self.formats = [dumper.format for dumper in dumpers]
        _check_length(params, dumpers)
        pairs = zip(params, dumpers, strict=True)
        return [None if value is None else dumper.dump(value) for value, dumper in pairs]

    def load_sequence(self, record: Sequence[Buffer | None]) -> tuple[Any, ...]:
        """Read one value for each type of `set_loader_types`."""
        _check_length(record, self._row_loaders)
        pairs = zip(record, self._row_loaders, strict=True)
        return tuple(None if data is None else loader.load(bytes(data)) for data, loader in pairs)


_PY_FORMATS: dict[str, PyFormat] = {format.value: format for format in PyFormat}


def _check_length(values: Sequence[object], adapters: Sequence[object]) -> None:
    if len(values) != len(adapters):
        raise ProgrammingError(f"expected {len(adapters)} values, got {len(values)}")


def _get_connection(context: AdaptContext | None) -> _rpool.BaseConnection | None:
    # A pool's `connection` can be a method.
    connection = getattr(context, "connection", None)
    return connection if isinstance(connection, _rpool.BaseConnection) else None


def _create_transformer(conversions: _rpool.Conversions, connection: Any) -> Transformer:
    """The native module calls this when a statement first needs a dumper or loader class."""
    snapshot = AdaptersMap()
    snapshot._conversions = conversions
    transformer = Transformer(snapshot)
    transformer.connection = connection
    return transformer


def load(oid: int, data: Buffer, connection: _rpool.BaseConnection | None = None) -> Any:
    """Read a built-in type from UTF-8 as rpool does by default, under the connection's settings."""
    return _rpool.load(oid, bytes(data), BUILTIN_CONVERSIONS, connection)


def dump(value: Any, context: AdaptContext | None = None) -> tuple[bytes, int] | None:
    """A value's text in UTF-8 and the OID it is sent with, or `None` for NULL."""
    return _rpool.dump(value, get_adapters(context)._conversions)
