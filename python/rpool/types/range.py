"""PostgreSQL's ranges."""

from __future__ import annotations

from datetime import date, datetime
from decimal import Decimal
from functools import total_ordering
from typing import Any, Generic, TypeVar

from ..abc import AdaptContext
from . import RangeInfo as RangeInfo
from ._native import InferringDumper, NativeDumper, NativeLoader

T = TypeVar("T")


@total_ordering
class Range(Generic[T]):
    """The values between two bounds, where `None` is no bound.

    It is sent as the range type of its bounds. With integers or no bounds, the server infers the
    type; the subclasses name one.
    """

    __slots__ = ("_bounds", "_lower", "_upper")

    def __init__(
        self,
        lower: T | None = None,
        upper: T | None = None,
        bounds: str = "[)",
        empty: bool = False,
    ) -> None:
        if empty:
            lower, upper, bounds = None, None, ""
        elif bounds not in ("[)", "(]", "()", "[]"):
            raise ValueError(f"bound flags not valid: {bounds!r}")
        elif lower is None or upper is None:
            bounds = ("(" if lower is None else bounds[0]) + (")" if upper is None else bounds[1])
        self._lower = lower
        self._upper = upper
        self._bounds = bounds

    @property
    def lower(self) -> T | None:
        return self._lower

    @property
    def upper(self) -> T | None:
        return self._upper

    @property
    def bounds(self) -> str:
        return self._bounds

    @property
    def isempty(self) -> bool:
        return not self._bounds

    @property
    def lower_inf(self) -> bool:
        return bool(self) and self._lower is None

    @property
    def upper_inf(self) -> bool:
        return bool(self) and self._upper is None

    @property
    def lower_inc(self) -> bool:
        return self._bounds.startswith("[")

    @property
    def upper_inc(self) -> bool:
        return self._bounds.endswith("]")

    def __contains__(self, item: Any) -> bool:
        lower, upper = self._lower, self._upper
        return (
            bool(self)
            and (lower is None or (item >= lower if self.lower_inc else item > lower))
            and (upper is None or (item <= upper if self.upper_inc else item < upper))
        )

    def __bool__(self) -> bool:
        return bool(self._bounds)

    def _key(self) -> tuple[Any, ...]:
        lower, upper = self._lower, self._upper
        return (lower is not None, lower), (upper is not None, upper), self._bounds

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, Range) else NotImplemented

    def __lt__(self, other: Range[T]) -> bool:
        """A stable order for sorting, which is not PostgreSQL's."""
        return self._key() < other._key() if isinstance(other, Range) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._lower, self._upper, self._bounds, self.isempty)

    def __repr__(self) -> str:
        fields = f"{self._lower!r}, {self._upper!r}, {self._bounds!r}" if self else "empty=True"
        return f"{type(self).__name__}({fields})"

    def __str__(self) -> str:
        if not self:
            return "empty"
        return f"{self._bounds[0]}{self._lower}, {self._upper}{self._bounds[1]}"


class Int4Range(Range[int]): ...


class Int8Range(Range[int]): ...


class NumericRange(Range[Decimal]): ...


class DateRange(Range[date]): ...


class TimestampRange(Range[datetime]): ...


class TimestamptzRange(Range[datetime]): ...


class RangeDumper(InferringDumper): ...


class RangeBinaryDumper(InferringDumper, binary=True): ...


class RangeLoader(NativeLoader): ...


class RangeBinaryLoader(NativeLoader, binary=True): ...


class Int4RangeDumper(NativeDumper, type_name="int4range"): ...


class Int4RangeBinaryDumper(NativeDumper, type_name="int4range", binary=True): ...


class Int8RangeDumper(NativeDumper, type_name="int8range"): ...


class Int8RangeBinaryDumper(NativeDumper, type_name="int8range", binary=True): ...


class NumericRangeDumper(NativeDumper, type_name="numrange"): ...


class NumericRangeBinaryDumper(NativeDumper, type_name="numrange", binary=True): ...


class DateRangeDumper(NativeDumper, type_name="daterange"): ...


class DateRangeBinaryDumper(NativeDumper, type_name="daterange", binary=True): ...


class TimestampRangeDumper(NativeDumper, type_name="tsrange"): ...


class TimestampRangeBinaryDumper(NativeDumper, type_name="tsrange", binary=True): ...


class TimestamptzRangeDumper(NativeDumper, type_name="tstzrange"): ...


class TimestamptzRangeBinaryDumper(NativeDumper, type_name="tstzrange", binary=True): ...


class Int4RangeLoader(NativeLoader, type_name="int4range"): ...


class Int4RangeBinaryLoader(NativeLoader, type_name="int4range", binary=True): ...


class Int8RangeLoader(NativeLoader, type_name="int8range"): ...


class Int8RangeBinaryLoader(NativeLoader, type_name="int8range", binary=True): ...


class NumericRangeLoader(NativeLoader, type_name="numrange"): ...


class NumericRangeBinaryLoader(NativeLoader, type_name="numrange", binary=True): ...


class DateRangeLoader(NativeLoader, type_name="daterange"): ...


class DateRangeBinaryLoader(NativeLoader, type_name="daterange", binary=True): ...


class TimestampRangeLoader(NativeLoader, type_name="tsrange"): ...


class TimestampRangeBinaryLoader(NativeLoader, type_name="tsrange", binary=True): ...


class TimestampTZRangeLoader(NativeLoader, type_name="tstzrange"): ...


class TimestampTZRangeBinaryLoader(NativeLoader, type_name="tstzrange", binary=True): ...


def register_range(info: RangeInfo, context: AdaptContext | None = None) -> None:
    """Send a `Range` with bounds of this type's subtype as this type, and let COPY use it."""
    if not info:
        raise TypeError("info is None: does the range type exist?")
    info.register(context)
