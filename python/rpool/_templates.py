"""Template strings (PEP 750) as queries, with psycopg's format specifiers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .errors import ProgrammingError
from .sql import SQL, Composable, Composed, Identifier, Literal, Placeholder, _convert_fragment
from .sql import _is_template as is_template


class _Text(SQL):
    """A template's own text, in which `%` is never a placeholder."""

    _is_data = True


def convert_template(template: Any, params: list[Any] | None) -> Composed:
    """Append the interpolated values to `params`. If it is `None`, they become literals."""
    return Composed(list(_iter_fragments(template, params)))


def _iter_fragments(template: Any, params: list[Any] | None) -> Iterator[Composable]:
    for item in template:
        if isinstance(item, str):
            yield _Text(item)
            continue
        field, specifier = f"{{{item.expression}}}", item.format_spec
        if item.conversion:
            raise TypeError(f"{field}: conversion !{item.conversion} is not supported in a query")
        value = _convert_fragment(item.value) or item.value
        if specifier not in ("", "s", "b", "t", "i", "l", "q"):
            raise ProgrammingError(f"{field}: format {specifier!r} is not one of s, b, t, i, l, q")
        if is_template(value) or isinstance(value, Composable):
            expected = {Identifier: "i", Literal: "l"}.get(type(value), "q")
            if specifier != expected:
                raise ProgrammingError(
                    f"{field} is of type {type(value).__name__}, which needs format ':{expected}'"
                )
            if is_template(value):
                yield from _iter_fragments(value, params)
            else:
                yield _mark_as_text(value)
        elif specifier == "q":
            raise ProgrammingError(f"{field}: format ':q' needs a template, SQL or Composed")
        elif specifier == "i":
            if not isinstance(value, str):
                raise ProgrammingError(f"{field}: format ':i' needs a str or an Identifier")
            yield Identifier(value)
        elif specifier == "l" or params is None:
            yield Literal(value)
        else:
            params.append(value)
            yield Placeholder(format=specifier or "s")


def _mark_as_text(fragment: Composable) -> Composable:
    if isinstance(fragment, Placeholder):
        raise ProgrammingError("a Placeholder cannot be used in a template: interpolate the value")
    if isinstance(fragment, Composed):
        return Composed([_mark_as_text(part) for part in fragment])
    return _Text(fragment.as_string()) if type(fragment) is SQL else fragment
