"""Sending any value as JSON, and choosing the JSON library."""

import json
import reprlib
from collections.abc import Callable
from typing import Any, TypeAlias

from .._rpool import Conversions
from ..abc import AdaptContext
from ._native import NativeDumper, NativeLoader

JsonDumpsFunction: TypeAlias = Callable[[Any], str | bytes]
JsonLoadsFunction: TypeAlias = Callable[[bytes], Any]


class _JsonWrapper:
    __slots__ = ("dumps", "obj")

    def __init__(self, obj: Any, dumps: JsonDumpsFunction | None = None) -> None:
        self.obj = obj
        self.dumps = dumps

    def __repr__(self) -> str:
        return f"{type(self).__name__}({reprlib.repr(self.obj)})"


class Json(_JsonWrapper):
    """Sends `obj` as `json`."""

    __slots__ = ()


class Jsonb(_JsonWrapper):
    """Sends `obj` as `jsonb`."""

    __slots__ = ()


class JsonDumper(NativeDumper, type_name="json"): ...


class JsonBinaryDumper(NativeDumper, type_name="json", binary=True): ...


class JsonbDumper(NativeDumper, type_name="jsonb"): ...


class JsonbBinaryDumper(NativeDumper, type_name="jsonb", binary=True): ...


class JsonLoader(NativeLoader, type_name="json"): ...


class JsonBinaryLoader(NativeLoader, type_name="json", binary=True): ...


class JsonbLoader(NativeLoader, type_name="jsonb"): ...


class JsonbBinaryLoader(NativeLoader, type_name="jsonb", binary=True): ...


def set_json_dumps(dumps: JsonDumpsFunction, context: AdaptContext | None = None) -> None:
    """Write JSON with `dumps` in a pool, connection or cursor, or in the whole process."""
    if context is None:
        Conversions.set_default_json_function(False, dumps)
    else:
        _, loads = context.adapters._conversions.json_functions
        context.adapters._replace(json_functions=[dumps, loads])


def set_json_loads(loads: JsonLoadsFunction, context: AdaptContext | None = None) -> None:
    """Read JSON with `loads`, which receives UTF-8 bytes."""
    if context is None:
        Conversions.set_default_json_function(True, None if loads is json.loads else loads)
    else:
        dumps, _ = context.adapters._conversions.json_functions
        context.adapters._replace(json_functions=[dumps, loads])
