"""Wrappers that send a number as a given type, and dumpers and loaders for numbers."""

from decimal import Decimal as Decimal

from ._native import InferringDumper, NativeLoader, NumberDumper


def _format_int(self: int) -> str:
    return f"{type(self).__name__}({int.__repr__(self)})"


def _format_float(self: float) -> str:
    return f"{type(self).__name__}({float.__repr__(self)})"


class Int2(int):
    """Sends the number as `int2`."""

    __slots__ = ()
    __str__, __repr__ = int.__repr__, _format_int


class Int4(int):
    """Sends the number as `int4`."""

    __slots__ = ()
    __str__, __repr__ = int.__repr__, _format_int


class Int8(int):
    """Sends the number as `int8`."""

    __slots__ = ()
    __str__, __repr__ = int.__repr__, _format_int


class IntNumeric(int):
    """Sends the number as `numeric`."""

    __slots__ = ()
    __str__, __repr__ = int.__repr__, _format_int


class Oid(int):
    """Sends the number as `oid`."""

    __slots__ = ()
    __str__, __repr__ = int.__repr__, _format_int


class Float4(float):
    """Sends the number as `float4`."""

    __slots__ = ()
    __str__, __repr__ = float.__repr__, _format_float


class Float8(float):
    """Sends the number as `float8`."""

    __slots__ = ()
    __str__, __repr__ = float.__repr__, _format_float


class IntDumper(InferringDumper, NumberDumper): ...


class IntBinaryDumper(InferringDumper, NumberDumper, binary=True): ...


class Int2Dumper(NumberDumper, type_name="int2"): ...


class Int2BinaryDumper(NumberDumper, type_name="int2", binary=True): ...


class Int4Dumper(NumberDumper, type_name="int4"): ...


class Int4BinaryDumper(NumberDumper, type_name="int4", binary=True): ...


class Int8Dumper(NumberDumper, type_name="int8"): ...


class Int8BinaryDumper(NumberDumper, type_name="int8", binary=True): ...


class IntNumericDumper(NumberDumper, type_name="numeric"): ...


class IntNumericBinaryDumper(NumberDumper, type_name="numeric", binary=True): ...


class OidDumper(NumberDumper, type_name="oid"): ...


class OidBinaryDumper(NumberDumper, type_name="oid", binary=True): ...


class FloatDumper(NumberDumper, type_name="float8"): ...


class FloatBinaryDumper(NumberDumper, type_name="float8", binary=True): ...


class Float4Dumper(NumberDumper, type_name="float4"): ...


class Float4BinaryDumper(NumberDumper, type_name="float4", binary=True): ...


class DecimalDumper(NumberDumper, type_name="numeric"): ...


class DecimalBinaryDumper(NumberDumper, type_name="numeric", binary=True): ...


class NumericDumper(NumberDumper, type_name="numeric"): ...


class NumericBinaryDumper(NumberDumper, type_name="numeric", binary=True): ...


class IntLoader(NativeLoader, type_name="int8"): ...


class Int2BinaryLoader(NativeLoader, type_name="int2", binary=True): ...


class Int4BinaryLoader(NativeLoader, type_name="int4", binary=True): ...


class Int8BinaryLoader(NativeLoader, type_name="int8", binary=True): ...


class OidBinaryLoader(NativeLoader, type_name="oid", binary=True): ...


class Float4BinaryLoader(NativeLoader, type_name="float4", binary=True): ...


class Float8BinaryLoader(NativeLoader, type_name="float8", binary=True): ...


class FloatLoader(NativeLoader, type_name="float8"): ...


class NumericLoader(NativeLoader, type_name="numeric"): ...


class NumericBinaryLoader(NativeLoader, type_name="numeric", binary=True): ...
