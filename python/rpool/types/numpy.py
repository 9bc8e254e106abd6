"""Dumpers for NumPy's integers. rpool sends NumPy's scalars without importing it."""

from ._native import NumberDumper


class NPInt16Dumper(NumberDumper, type_name="int2"): ...


class NPInt16BinaryDumper(NumberDumper, type_name="int2", binary=True): ...


class NPInt32Dumper(NumberDumper, type_name="int4"): ...


class NPInt32BinaryDumper(NumberDumper, type_name="int4", binary=True): ...


class NPInt64Dumper(NumberDumper, type_name="int8"): ...


class NPInt64BinaryDumper(NumberDumper, type_name="int8", binary=True): ...


class NPNumericDumper(NumberDumper, type_name="numeric"): ...


class NPNumericBinaryDumper(NumberDumper, type_name="numeric", binary=True): ...
