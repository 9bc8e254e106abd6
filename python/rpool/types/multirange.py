"""PostgreSQL's multiranges."""

from collections import UserList
from collections.abc import Iterable
from datetime import date, datetime
from decimal import Decimal
from typing import Any, SupportsIndex, TypeVar

from ..abc import AdaptContext
from . import MultirangeInfo as MultirangeInfo
from ._native import InferringDumper, NativeDumper, NativeLoader
from .range import Range

T = TypeVar("T")


def _check_range(item: Range[T]) -> Range[T]:
    if not isinstance(item, Range):
        raise TypeError(f"a Multirange holds ranges, not {type(item).__name__}")
    return item


class Multirange(UserList[Range[T]]):
    """A list of ranges, typed as a `Range` of the same bounds is."""

    def __init__(self, items: Iterable[Range[T]] = ()) -> None:
        super().__init__(map(_check_range, items))

    def __setitem__(self, index: Any, value: Any) -> None:
        if not isinstance(index, slice):
            self.data[index] = _check_range(value)
        elif isinstance(value, Iterable):
            self.data[index] = [_check_range(item) for item in value]
        else:
            raise TypeError("can only assign an iterable to a slice")

    def insert(self, i: SupportsIndex, item: Range[T]) -> None:
        self.data.insert(i, _check_range(item))

    def append(self, item: Range[T]) -> None:
        self.data.append(_check_range(item))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.data!r})"

    def __str__(self) -> str:
        return "{" + ", ".join(map(str, self.data)) + "}"


class Int4Multirange(Multirange[int]): ...


class Int8Multirange(Multirange[int]): ...


class NumericMultirange(Multirange[Decimal]): ...


class DateMultirange(Multirange[date]): ...


class TimestampMultirange(Multirange[datetime]): ...


class TimestamptzMultirange(Multirange[datetime]): ...


class MultirangeDumper(InferringDumper): ...


class MultirangeBinaryDumper(InferringDumper, binary=True): ...


class MultirangeLoader(NativeLoader): ...


class MultirangeBinaryLoader(NativeLoader, binary=True): ...


class Int4MultirangeDumper(NativeDumper, type_name="int4multirange"): ...


class Int4MultirangeBinaryDumper(NativeDumper, type_name="int4multirange", binary=True): ...


class Int8MultirangeDumper(NativeDumper, type_name="int8multirange"): ...


class Int8MultirangeBinaryDumper(NativeDumper, type_name="int8multirange", binary=True): ...


class NumericMultirangeDumper(NativeDumper, type_name="nummultirange"): ...


class NumericMultirangeBinaryDumper(NativeDumper, type_name="nummultirange", binary=True): ...


class DateMultirangeDumper(NativeDumper, type_name="datemultirange"): ...


class DateMultirangeBinaryDumper(NativeDumper, type_name="datemultirange", binary=True): ...


class TimestampMultirangeDumper(NativeDumper, type_name="tsmultirange"): ...


class TimestampMultirangeBinaryDumper(NativeDumper, type_name="tsmultirange", binary=True): ...


class TimestamptzMultirangeDumper(NativeDumper, type_name="tstzmultirange"): ...


class TimestamptzMultirangeBinaryDumper(NativeDumper, type_name="tstzmultirange", binary=True): ...


class Int4MultirangeLoader(NativeLoader, type_name="int4multirange"): ...


class Int4MultirangeBinaryLoader(NativeLoader, type_name="int4multirange", binary=True): ...


class Int8MultirangeLoader(NativeLoader, type_name="int8multirange"): ...


class Int8MultirangeBinaryLoader(NativeLoader, type_name="int8multirange", binary=True): ...


class NumericMultirangeLoader(NativeLoader, type_name="nummultirange"): ...


class NumericMultirangeBinaryLoader(NativeLoader, type_name="nummultirange", binary=True): ...


class DateMultirangeLoader(NativeLoader, type_name="datemultirange"): ...


class DateMultirangeBinaryLoader(NativeLoader, type_name="datemultirange", binary=True): ...


class TimestampMultirangeLoader(NativeLoader, type_name="tsmultirange"): ...


class TimestampMultirangeBinaryLoader(NativeLoader, type_name="tsmultirange", binary=True): ...


class TimestampTZMultirangeLoader(NativeLoader, type_name="tstzmultirange"): ...


class TimestampTZMultirangeBinaryLoader(NativeLoader, type_name="tstzmultirange", binary=True): ...


def register_multirange(info: MultirangeInfo, context: AdaptContext | None = None) -> None:
    """Send a `Multirange` with bounds of this type's subtype as this type, and let COPY use it."""
    if not info:
        raise TypeError("info is None: does the multirange type exist?")
    info.register(context)
