"""Dumpers and loaders for `bool`."""

from typing import Any

from ..abc import Buffer
from ._native import NativeDumper, NativeLoader


class BoolDumper(NativeDumper, type_name="bool"):
    def quote(self, obj: Any) -> Buffer:
        return b"true" if obj else b"false"


class BoolBinaryDumper(NativeDumper, type_name="bool", binary=True): ...


class BoolLoader(NativeLoader, type_name="bool"): ...


class BoolBinaryLoader(NativeLoader, type_name="bool", binary=True): ...
