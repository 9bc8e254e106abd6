"""Dumpers and loaders for text and `bytea`."""

from ._native import NativeDumper, NativeLoader


class StrDumper(NativeDumper, type_name="text"): ...


class StrBinaryDumper(NativeDumper, type_name="text", binary=True): ...


class StrDumperUnknown(NativeDumper):
    """Leaves the type to the server, as rpool does by default."""


class StrDumperVarchar(NativeDumper, type_name="varchar"): ...


class StrBinaryDumperVarchar(NativeDumper, type_name="varchar", binary=True): ...


class StrDumperName(NativeDumper, type_name="name"): ...


class StrBinaryDumperName(NativeDumper, type_name="name", binary=True): ...


class BytesDumper(NativeDumper, type_name="bytea"): ...


class BytesBinaryDumper(NativeDumper, type_name="bytea", binary=True): ...


class TextLoader(NativeLoader, type_name="text"):
    """Leaves a value as the `str` that the server sent."""


class TextBinaryLoader(NativeLoader, type_name="text", binary=True): ...


class ByteaLoader(NativeLoader, type_name="bytea"): ...


class ByteaBinaryLoader(NativeLoader, type_name="bytea", binary=True): ...
