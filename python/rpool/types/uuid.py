"""Dumpers and loaders for `uuid`."""

from ._native import NativeDumper, NativeLoader


class UUIDDumper(NativeDumper, type_name="uuid"): ...


class UUIDBinaryDumper(NativeDumper, type_name="uuid", binary=True): ...


class UUIDLoader(NativeLoader, type_name="uuid"): ...


class UUIDBinaryLoader(NativeLoader, type_name="uuid", binary=True): ...
