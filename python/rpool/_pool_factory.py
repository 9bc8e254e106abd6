"""Opens one of the process's pools from the arguments of `Pool` and `connect`."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from types import BuiltinMethodType, MethodType
from typing import TYPE_CHECKING, Any

from .adapt import AdaptContext, get_adapters
from .rows import tuple_row

if TYPE_CHECKING:
    from ._connection import ConnectionCommon
    from ._rpool import BasePool
    from ._typing import Password
    from .rows import RowFactory


def open_pool(
    handle: BasePool,
    conninfo: str,
    connection_class: type[ConnectionCommon],
    kind: str,
    /,
    *,
    autocommit: bool = False,
    row_factory: RowFactory[Any] | None = None,
    cursor_factory: Callable[..., Any] | None = None,
    context: AdaptContext | None = None,
    password: Password | None = None,
    prepare_threshold: int | None = 0,
    **options: Any,
) -> BasePool:
    """`kind` is "shared", "exclusive" (shared with no other such handle) or "unlimited"."""
    # In psycopg this is how prepared statements are turned off.
    if prepare_threshold is None:
        options.setdefault("statement_cache_size", 0)
    function = None
    if callable(password):
        function = (_get_function_id(password), password)
    else:
        options["password"] = password
    handle._open(
        (conninfo, format_options(options)),
        kind,
        function,
        bool(autocommit),
        (
            connection_class,
            cursor_factory or connection_class._default_cursor,
            row_factory or tuple_row,
            get_adapters(context),
        ),
    )
    return handle


def format_options(options: dict[str, Any]) -> list[tuple[str, str]]:
    return [(name, _format_option(value)) for name, value in options.items() if value is not None]


def _format_option(value: object) -> str:
    if isinstance(value, timedelta):
        return str(value.total_seconds())
    if isinstance(value, bytes):
        return value.decode()
    return str(int(value) if isinstance(value, bool) else value)


def _get_function_id(function: Callable[[], str]) -> int:
    """The pool keeps a reference to `function`, so its id cannot be reused."""
    # Each access of a bound method creates a new object, which must select the same pool.
    if isinstance(function, MethodType):
        return hash((id(function.__self__), id(function.__func__))) % 2**64
    if isinstance(function, BuiltinMethodType):
        return hash((id(function.__self__), function.__name__)) % 2**64
    return id(function)
