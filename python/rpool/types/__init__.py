"""PostgreSQL's types by name and OID. The submodules have wrappers, dumpers and loaders."""

from __future__ import annotations

from collections.abc import Coroutine, Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, overload

from .._generators import Steps
from .._rpool import get_builtin_types

if TYPE_CHECKING:
    from typing_extensions import Self

    from .._connection import AsyncConnection, Connection
    from ..abc import AdaptContext
    from ..sql import Identifier

    T = TypeVar("T", bound="TypeInfo")
else:

    def __getattr__(name: str) -> object:
        """Import a submodule at first access, so that `import rpool` stays fast."""
        if name.startswith("_") or not find_spec(f"{__name__}.{name}"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module(f"{__name__}.{name}")


__all__ = ["TypeInfo", "TypesRegistry"]

_REGTYPES = {
    "bool": "boolean",
    "bpchar": "character",
    "char": '"char"',
    "float4": "real",
    "float8": "double precision",
    "int2": "smallint",
    "int4": "integer",
    "int8": "bigint",
    "time": "time without time zone",
    "timestamp": "timestamp without time zone",
    "timestamptz": "timestamp with time zone",
    "timetz": "time with time zone",
    "varbit": "bit varying",
    "varchar": "character varying",
}
_ALIASES = {"decimal": "numeric", "int": "int4"}


class TypeInfo:
    """A type's name, its OID and its array's. `regtype` is its name in SQL."""

    # What `fetch` reads: each argument of the constructor, as an expression over `pg_type t`.
    _columns: ClassVar[dict[str, str]] = {"delimiter": "t.typdelim"}
    # A condition over `pg_type t` for the types that this class describes.
    _condition: ClassVar[str] = "true"

    def __init__(
        self, name: str, oid: int, array_oid: int, *, regtype: str = "", delimiter: str = ","
    ) -> None:
        self.name = name
        self.oid = oid
        self.array_oid = array_oid
        self.regtype = regtype or name
        self.delimiter = delimiter

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__}: {self.name} (oid: {self.oid}, array oid: {self.array_oid})>"
        )

    @overload
    @classmethod
    def fetch(cls, conn: Connection[Any], name: str | Identifier) -> Self | None: ...

    @overload
    @classmethod
    def fetch(
        cls, conn: AsyncConnection[Any], name: str | Identifier
    ) -> Coroutine[Any, Any, Self | None]: ...

    @classmethod
    def fetch(cls, conn: Connection[Any] | AsyncConnection[Any], name: str | Identifier) -> Any:
        """Look a type up in the database, or return `None`. It opens no transaction."""
        if not hasattr(conn, "_fetch_internal_rows"):
            raise TypeError(
                f"expected a Connection or an AsyncConnection, got {type(conn).__name__}"
            )
        columns = {
            "name": "t.typname",
            "oid": "t.oid",
            "array_oid": "t.typarray",
            "regtype": "t.oid::pg_catalog.regtype::pg_catalog.text",
            **cls._columns,
        }

        def steps() -> Steps[TypeInfo | None]:
            rows = yield from conn._fetch_internal_rows(
                f"SELECT {', '.join(columns.values())} FROM pg_catalog.pg_type t"
                f" WHERE t.oid = pg_catalog.to_regtype(%s) AND {cls._condition}",
                name if isinstance(name, str) else name.as_string(None),
            )
            return cls(**dict(zip(columns, rows[0], strict=True))) if rows else None

        return conn._run_steps(steps())

    def register(self, context: AdaptContext | None = None) -> None:
        """Add this type and its array to the registry of `context`, or of the process."""
        from .._adapters_map import get_adapters

        get_adapters(context).types.add(self)


class TypesRegistry:
    """Types by name or OID. An array's name or OID finds the type of its elements."""

    def __init__(self, template: TypesRegistry | None = None) -> None:
        # Shared with copies, so it is replaced and never modified.
        self._entries: dict[Any, Any] = template._entries if template else {}

    def add(self, info: TypeInfo) -> None:
        added = dict.fromkeys(_list_keys(info), info)
        if not added.items() <= self._entries.items():
            self._entries = self._entries | added

    def clear(self) -> None:
        self._entries = {}

    def get(self, key: int | str) -> TypeInfo | None:
        if isinstance(key, str):
            key = key.removesuffix("[]")
            key = _ALIASES.get(key, key)
        elif not isinstance(key, int):
            raise TypeError(f"a type's key is an OID or a name, not {type(key).__name__}")
        return self._entries.get(key)

    def get_oid(self, name: str) -> int:
        return self[name].array_oid if name.endswith("[]") else self[name].oid

    def get_by_subtype(self, cls: type[T], subtype: int | str) -> T | None:
        """The `RangeInfo` or `MultirangeInfo`, according to `cls`, with bounds of a type."""
        info = self.get(subtype)
        kind = "multirange" if issubclass(cls, MultirangeInfo) else "range"
        return self._entries.get((kind, info.oid)) if info else None

    def __getitem__(self, key: int | str) -> TypeInfo:
        if info := self.get(key):
            return info
        raise KeyError(f"couldn't find the type {key!r} in the types registry")

    def __iter__(self) -> Iterator[TypeInfo]:
        return iter(dict.fromkeys(self._entries.values()))


class RangeInfo(TypeInfo):
    """A range type. `subtype_oid` is the type of its bounds."""

    _columns: ClassVar[dict[str, str]] = {
        "subtype_oid": "(SELECT rngsubtype FROM pg_catalog.pg_range WHERE rngtypid = t.oid)"
    }
    _condition = "t.typtype = 'r'"

    def __init__(
        self, name: str, oid: int, array_oid: int, *, regtype: str = "", subtype_oid: int
    ) -> None:
        super().__init__(name, oid, array_oid, regtype=regtype)
        self.subtype_oid = subtype_oid


class MultirangeInfo(TypeInfo):
    """A multirange type, with ranges of type `range_oid` and bounds of type `subtype_oid`."""

    _columns: ClassVar[dict[str, str]] = {
        "range_oid": "(SELECT rngtypid FROM pg_catalog.pg_range WHERE rngmultitypid = t.oid)",
        "subtype_oid": "(SELECT rngsubtype FROM pg_catalog.pg_range WHERE rngmultitypid = t.oid)",
    }
    _condition = "t.typtype = 'm'"

    def __init__(
        self,
        name: str,
        oid: int,
        array_oid: int,
        *,
        regtype: str = "",
        range_oid: int,
        subtype_oid: int,
    ) -> None:
        super().__init__(name, oid, array_oid, regtype=regtype)
        self.range_oid = range_oid
        self.subtype_oid = subtype_oid


def _list_keys(info: Any) -> list[object]:
    """`info` may also be one of psycopg's classes."""
    keys = [info.name, info.regtype, info.oid, info.array_oid]
    if hasattr(info, "subtype_oid"):
        keys.append(("multirange" if hasattr(info, "range_oid") else "range", info.subtype_oid))
    return [key for key in keys if key]


def _create_builtin_types() -> TypesRegistry:
    registry = TypesRegistry()
    for name, oid, array_oid, subtype in get_builtin_types():
        if not subtype:
            delimiter = ";" if name == "box" else ","
            regtype = _REGTYPES.get(name, name)
            info = TypeInfo(name, oid, array_oid, regtype=regtype, delimiter=delimiter)
        elif name.endswith("multirange"):
            range_oid = registry.get_oid(name.replace("multi", ""))
            info = MultirangeInfo(name, oid, array_oid, range_oid=range_oid, subtype_oid=subtype)
        else:
            info = RangeInfo(name, oid, array_oid, subtype_oid=subtype)
        registry._entries.update(dict.fromkeys(_list_keys(info), info))
    return registry


BUILTIN_TYPES: TypesRegistry = _create_builtin_types()
