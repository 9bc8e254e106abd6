"""Row factories: they set the type of the rows that the fetch methods return."""

from __future__ import annotations

import keyword
import re
from collections import namedtuple
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeAlias

from ._rpool import DictMaker
from .errors import InterfaceError, ProgrammingError

TupleRow: TypeAlias = tuple[Any, ...]
DictRow: TypeAlias = dict[str, Any]

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    from ._rpool import BaseCursor

    Row = TypeVar("Row", covariant=True, default=TupleRow)
else:
    from typing import TypeVar

    Row = TypeVar("Row", covariant=True)

T = TypeVar("T")

RowMaker: TypeAlias = Callable[[Sequence[Any]], T]
RowFactory: TypeAlias = Callable[[Any], RowMaker[T]]
AsyncRowFactory: TypeAlias = RowFactory[T]
BaseRowFactory: TypeAlias = RowFactory[T]


def tuple_row(cursor: BaseCursor) -> RowMaker[TupleRow]:
    """Rows as tuples. This is the default."""
    return tuple


def dict_row(cursor: BaseCursor) -> RowMaker[DictRow]:
    """Rows as dicts, keyed by column name."""
    return DictMaker(cursor._names)


def namedtuple_row(cursor: BaseCursor) -> RowMaker[NamedTuple]:
    """Rows as named tuples. Names are changed where Python needs it: `?column?` is `f_column_`."""
    return _build_namedtuple_maker(cursor._names)


def scalar_row(cursor: BaseCursor) -> RowMaker[Any]:
    """Each row's first value."""
    if not cursor._names:
        raise ProgrammingError("at least one column expected")
    return itemgetter(0)


def class_row(cls: type[T]) -> RowFactory[T]:
    """Rows as instances of `cls`, which is given each column as a keyword argument."""
    return kwargs_row(cls)


def args_row(func: Callable[..., T]) -> RowFactory[T]:
    """Rows as `func(*values)`."""
    return lambda cursor: lambda values: func(*values)


def kwargs_row(func: Callable[..., T]) -> RowFactory[T]:
    """Rows as `func(**columns)`."""

    def factory(cursor: BaseCursor) -> RowMaker[T]:
        as_dict = dict_row(cursor)
        return lambda values: func(**as_dict(values))

    return factory


def no_result(values: Sequence[Any]) -> NoReturn:
    """The row maker that a row factory returns for a result without columns."""
    raise InterfaceError("the cursor doesn't have a result")


@lru_cache(512)
def _build_namedtuple_maker(names: tuple[str, ...]) -> RowMaker[Any]:
    make_class: Callable[..., type] = namedtuple
    return partial(tuple.__new__, make_class("Row", map(_to_identifier, names), rename=True))


def _to_identifier(name: str) -> str:
    name = re.sub(r"\W", "_", name)
    if not name[:1].isalpha():
        return f"f{name}"
    return f"{name}_" if keyword.iskeyword(name) else name
