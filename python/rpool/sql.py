"""SQL composition, with quoted identifiers and literals."""

from __future__ import annotations

import string
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from . import _rpool
from .adapt import AdaptContext, get_adapters


class Composable:
    """An SQL fragment. It is accepted wherever a query is."""

    def __init__(self, obj: Any) -> None:
        self._obj = obj

    def _compose(self, context: AdaptContext | None, placeholders: bool) -> str:
        """With `placeholders`, the result will be searched for `%s`."""
        text = self.as_string(context)
        return text.replace("%", "%%") if placeholders and self._is_data else text

    _is_data = False

    def as_string(self, context: AdaptContext | None = None) -> str:
        raise NotImplementedError

    def as_bytes(self, context: AdaptContext | None = None) -> bytes:
        connection: Any = _get_connection(context)
        return self.as_string(context).encode(connection.info.encoding if connection else "utf-8")

    def __add__(self, other: Composable) -> Composed:
        if not isinstance(other, Composable):
            return NotImplemented
        return Composed([*_get_parts(self), *_get_parts(other)])

    def __mul__(self, times: int) -> Composed:
        return Composed([self] * times)

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and bool(self._obj == vars(other)["_obj"])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._obj!r})"


class Composed(Composable):
    """A sequence of fragments. An item that is not a `Composable` becomes a `Literal`."""

    _obj: list[Composable]

    def __init__(self, seq: Sequence[Any]) -> None:
        super().__init__([_convert_fragment(part) or Literal(part) for part in seq])

    def _compose(self, context: AdaptContext | None, placeholders: bool) -> str:
        return "".join([part._compose(context, placeholders) for part in self._obj])

    def as_string(self, context: AdaptContext | None = None) -> str:
        return self._compose(context, False)

    def join(self, joiner: SQL | str) -> Composed:
        return (joiner if isinstance(joiner, SQL) else SQL(joiner)).join(self._obj)

    def __iter__(self) -> Iterator[Composable]:
        return iter(self._obj)


class SQL(Composable):
    """Literal SQL text. It is not escaped, so it must not come from a user."""

    _obj: str

    def __init__(self, obj: str) -> None:
        if not isinstance(obj, str):
            raise TypeError(f"SQL values must be strings, got {obj!r} instead")
        super().__init__(obj)

    def as_string(self, context: AdaptContext | None = None) -> str:
        return self._obj

    def format(self, *args: Any, **kwargs: Any) -> Composed:
        """Fill `{}`, `{0}` and `{name}` with fragments, or with values as literals."""
        parts: list[Any] = []
        automatic = numbered = 0
        for text, field, spec, conversion in string.Formatter().parse(self._obj):
            if spec or conversion:
                raise ValueError("SQL.format() takes no format specification or conversion")
            if text:
                parts.append(SQL(text))
            if field == "":
                parts.append(args[automatic])
                automatic += 1
            elif field and field.isdigit():
                parts.append(args[int(field)])
                numbered += 1
            elif field:
                parts.append(kwargs[field])
        if automatic and numbered:
            raise ValueError("cannot mix automatic and manual field numbering")
        return Composed(parts)

    def join(self, seq: Iterable[Any]) -> Composed:
        """Join fragments or values. Joining template strings returns a template string."""
        parts = list(seq)
        if not any(map(_is_template, parts)):
            return Composed([piece for part in parts for piece in (self, part)][1:])
        if not all(map(_is_template, parts)):
            raise TypeError("template strings can only be joined with other template strings")
        items = [item for part in parts for item in (self._obj, *part)][1:]
        template: Composed = type(parts[0])(*items)
        return template


class Identifier(Composable):
    """A quoted name. Several strings are joined by dots, as in `"schema"."table"`."""

    _obj: tuple[str, ...]
    _is_data = True

    def __init__(self, *strings: str) -> None:
        if not strings or not all(isinstance(part, str) for part in strings):
            raise TypeError(f"an Identifier takes one or more strings, got {strings!r}")
        super().__init__(strings)

    def as_string(self, context: AdaptContext | None = None) -> str:
        return ".".join(['"' + part.replace('"', '""') + '"' for part in self._obj])

    def __repr__(self) -> str:
        return f"Identifier({', '.join(map(repr, self._obj))})"


class Literal(Composable):
    """A value written into the SQL, for statements that take no parameters."""

    _is_data = True

    def as_string(self, context: AdaptContext | None = None) -> str:
        return _rpool.quote_literal(
            self._obj, get_adapters(context)._conversions, _get_connection(context)
        )


class Placeholder(Composable):
    """`%s`, or `%(name)s`."""

    def __init__(self, name: str = "", format: str = "s") -> None:
        if not isinstance(name, str):
            raise TypeError(f"a placeholder's name must be a string, got {name!r}")
        if ")" in name or format not in ("s", "b", "t"):
            raise ValueError(f"invalid placeholder: {name!r}, {format!r}")
        super().__init__(name)
        self._format = format

    def as_string(self, context: AdaptContext | None = None) -> str:
        return f"%({self._obj}){self._format}" if self._obj else f"%{self._format}"

    def __repr__(self) -> str:
        arguments = [repr(self._obj)] if self._obj else []
        if self._format != "s":
            arguments.append(f"format={'BINARY' if self._format == 'b' else 'TEXT'}")
        return f"Placeholder({', '.join(arguments)})"


NULL = SQL("NULL")
DEFAULT = SQL("DEFAULT")


def quote(obj: Any, context: AdaptContext | None = None) -> str:
    """A value as an SQL literal."""
    return Literal(obj).as_string(context)


def as_string(obj: Any, context: AdaptContext | None = None) -> str:
    return _convert_object(obj).as_string(context)


def as_bytes(obj: Any, context: AdaptContext | None = None) -> bytes:
    return _convert_object(obj).as_bytes(context)


def _is_template(obj: object) -> bool:
    # The module exists from Python 3.14, and need not be imported for a template to exist.
    return type(obj).__module__ == "string.templatelib" and type(obj).__name__ == "Template"


def _convert_object(obj: Any) -> Composable:
    if not _is_template(obj):
        return Composed([obj])
    from ._templates import convert_template

    return convert_template(obj, None)


def _convert_fragment(obj: Any) -> Composable | None:
    """Return `obj` if it is a fragment, rpool's equivalent if it is psycopg's, or else `None`."""
    if isinstance(obj, Composable):
        return obj
    module = sys.modules.get("psycopg.sql")
    if module is None or not isinstance(obj, module.Composable):
        return None
    if isinstance(obj, module.Composed):
        return Composed(list(obj))
    if type(obj) is module.Identifier:
        return Identifier(*obj._obj)
    return Literal(obj._obj) if type(obj) is module.Literal else SQL(obj.as_string(None))


def _convert_query(query: Any, params: Any) -> tuple[Composable, Any]:
    """Convert a template string or one of psycopg's fragments, and return it with its values."""
    if fragment := _convert_fragment(query):
        return fragment, params
    if not _is_template(query):
        kind = f"{type(query).__module__}.{type(query).__qualname__}".removeprefix("builtins.")
        raise TypeError(f"a query is a str, bytes, a template string or an sql object, not {kind}")
    if params is not None:
        raise TypeError("a template string query takes no parameters")
    from ._templates import convert_template

    values: list[Any] = []
    return convert_template(query, values), values


def _get_parts(piece: Composable) -> Iterable[Composable]:
    return piece if isinstance(piece, Composed) else [piece]


def _get_connection(context: AdaptContext | None) -> _rpool.BaseConnection | None:
    return getattr(context, "connection", None)
