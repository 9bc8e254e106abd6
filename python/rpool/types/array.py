"""Dumpers and loaders for arrays."""

from typing import Any

from ..abc import AdaptContext
from . import TypeInfo
from ._native import InferringDumper, NativeLoader


class _BaseListDumper(InferringDumper):
    """It can also be registered for another collection, such as `tuple` or `set`."""

    def _prepare(self, obj: Any) -> Any:
        return obj if isinstance(obj, list) else list(obj)


class ListDumper(_BaseListDumper): ...


class ListBinaryDumper(_BaseListDumper, binary=True): ...


class ArrayLoader(NativeLoader): ...


class ArrayBinaryLoader(NativeLoader, binary=True): ...


def register_array(info: TypeInfo, context: AdaptContext | None = None) -> None:
    """Make a type's array known to COPY and to lists. Reading query results does not need it."""
    if not info.array_oid:
        raise ValueError(f"the type {info.name} has no array type")
    info.register(context)
