"""The registrations of the process, a pool, a connection or a cursor."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ._rpool import BaseAdaptersMap, Conversions
from .abc import PyFormat
from .errors import ProgrammingError
from .pq import Format
from .types import BUILTIN_TYPES, TypesRegistry

if TYPE_CHECKING:
    from typing_extensions import Self

    from .abc import AdaptContext, Dumper, Loader

_FIELDS = (
    "loaders",
    "dumpers",
    "oid_dumpers",
    "converters",
    "types",
    "json_functions",
    "range_classes",
)
# The indexes of `Conversions.dumpers`.
_FORMAT_INDEXES = {PyFormat.AUTO: 0, PyFormat.TEXT: 1, PyFormat.BINARY: 2}

BUILTIN_CONVERSIONS = Conversions(
    [{}, {}], [{}, {}, {}], [{}, {}], {}, BUILTIN_TYPES._entries, [None, None], None
)


class AdaptersMap(BaseAdaptersMap):
    """Dumpers, loaders and types. It starts as a copy of `template`, or with rpool's own.

    The tables are immutable and shared with copies: a registration replaces those that it changes.
    """

    def __init__(
        self, template: AdaptersMap | None = None, types: TypesRegistry | None = None
    ) -> None:
        self._conversions = template._conversions if template else BUILTIN_CONVERSIONS
        if types is not None and not template:
            self._replace(types=types._entries)

    @property
    def adapters(self) -> AdaptersMap:
        return self

    @property
    def connection(self) -> None:
        return None

    @property
    def types(self) -> TypesRegistry:
        return _AdaptersTypes(self)

    def copy(self) -> Self:
        return type(self)(self)

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> Self:
        return self.copy()

    def register_loader(
        self, oid: int | str, loader: type[Loader] | Callable[[bytes], Any]
    ) -> None:
        """Read a type, and the elements of its arrays, with a `Loader` or a function of bytes.

        A type that is not built in can be specified by its name in `pg_type`, without its schema.
        """
        if not isinstance(oid, int | str):
            raise TypeError(f"a loader is registered for an OID or a type's name, not {oid!r}")
        if isinstance(oid, str) and self.types.get(oid):
            oid = self.types.get_oid(oid) or oid
        loaders = self._conversions.loaders
        index = getattr(loader, "format", Format.TEXT) if isinstance(loader, type) else Format.TEXT
        loaders[index] = loaders[index] | {oid: loader}
        self._replace(loaders=loaders)

    def register_dumper(self, cls: type | str | None, dumper: type[Dumper]) -> None:
        """Write a class and its subclasses with a `Dumper`. `cls` may be a dotted name.

        `%s` uses the dumper that was registered last. One with an `oid` also serves that type in
        `Copy.set_types`, and only that if `cls` is `None`.
        """
        if not (cls is None or isinstance(cls, type | str)):
            raise TypeError(f"a dumper is registered for a class or its name, not {cls!r}")
        dumpers, oid_dumpers = self._conversions.dumpers, self._conversions.oid_dumpers
        if cls is not None:
            for format in (PyFormat.AUTO, PyFormat.from_pq(dumper.format)):
                index = _FORMAT_INDEXES[format]
                dumpers[index] = _remove_class(dumpers[index], cls) | {cls: dumper}
        if dumper.oid:
            oid_dumpers[dumper.format] = oid_dumpers[dumper.format] | {dumper.oid: dumper}
        self._replace(dumpers=dumpers, oid_dumpers=oid_dumpers)

    def register_converter(self, cls: type | str, convert: Callable[[Any], Any]) -> None:
        """Send `convert(value)` in place of each value of a class and its subclasses.

        It may return any value that rpool can send, such as a `str`, a `Jsonb` or a `Typed`.
        """
        self._replace(
            converters=_remove_class(self._conversions.converters, cls) | {cls: convert},
            dumpers=[_remove_class(table, cls) for table in self._conversions.dumpers],
        )

    def get_dumper(self, cls: type, format: PyFormat) -> type[Dumper]:
        """The dumper class for `cls`, or for its nearest base class that has one."""
        format = PyFormat(format)
        dumpers = self._conversions.dumpers[_FORMAT_INDEXES[format]]
        if dumper := dumpers.get(cls):
            return dumper
        from .types._defaults import DUMPERS, ConverterDumper

        for base in cls.__mro__:
            keys = (base, _get_dotted_name(base))
            for key in keys:
                if key in dumpers:
                    return dumpers[key]
            if any(key in self._conversions.converters for key in keys):
                return ConverterDumper
            if dumper := DUMPERS[format].get(keys[1]):
                return dumper
        raise ProgrammingError(
            f"cannot adapt type {cls.__name__!r} using placeholder '%{format.value}'"
            f" (format: {format.name})"
        )

    def get_dumper_by_oid(self, oid: int, format: Format) -> type[Dumper]:
        from .types._defaults import find_oid_dumper

        dumper = self._conversions.oid_dumpers[format].get(oid)
        if dumper := dumper or find_oid_dumper(oid, Format(format), self.types):
            return dumper
        raise ProgrammingError(
            f"cannot find a dumper for the type with OID {oid} (format: {Format(format).name})"
        )

    def get_loader(self, oid: int, format: Format) -> type[Loader] | None:
        from .types._defaults import FunctionLoader, find_loader

        match self._conversions.loaders[format].get(oid):
            case None:
                return find_loader(oid, Format(format), self.types)
            case type() as loader if hasattr(loader, "load"):
                return loader
            case _:
                return FunctionLoader

    def _replace(self, **changes: Any) -> None:
        current = self._conversions
        fields = [changes[name] if name in changes else getattr(current, name) for name in _FIELDS]
        self._conversions = Conversions(*fields)


class _AdaptersTypes(TypesRegistry):
    """A view of the types in an `AdaptersMap`."""

    def __init__(self, owner: AdaptersMap) -> None:
        self._owner = owner

    @property
    def _entries(self) -> dict[Any, Any]:
        return self._owner._conversions.types

    @_entries.setter
    def _entries(self, entries: dict[Any, Any]) -> None:
        self._owner._replace(types=entries)


def _get_dotted_name(cls: type | str) -> str:
    return cls if isinstance(cls, str) else f"{cls.__module__}.{cls.__qualname__}"


def _remove_class(table: dict[type | str, Any], cls: type | str) -> dict[type | str, Any]:
    """Return `table` without the entries that would take precedence over a new one for `cls`."""
    name = _get_dotted_name(cls)
    return {
        key: value
        for key, value in table.items()
        if key is not cls and key != name and _get_dotted_name(key) != cls
    }


adapters = AdaptersMap()
"""The process's conversions, which every pool starts from."""


def get_adapters(context: AdaptContext | None) -> AdaptersMap:
    return adapters if context is None else context.adapters
