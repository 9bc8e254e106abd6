"""The state that an engine's `connect` listeners leave, restored at each checkout."""

from __future__ import annotations

from typing import Any, TypeVar

from .._connection_state import ConnectionState
from .._rpool import SessionSnapshot

T = TypeVar("T")


class ListenerState(ConnectionState):
    """A connection's state and its record's `info`."""

    def __init__(
        self, connection: Any, snapshot: SessionSnapshot | None, info: dict[Any, Any]
    ) -> None:
        super().__init__(connection, snapshot)
        self._info = copy_containers(info)

    def copy_info(self) -> dict[Any, Any]:
        return copy_containers(self._info)

    def restore_session(self, dbapi_connection: Any) -> None:
        if self.snapshot is not None:
            dbapi_connection._restore_session(self.snapshot)


def copy_containers(value: T, copies: dict[int, Any] | None = None) -> T:
    """Copy nested dicts, lists and sets. Other objects, such as locks, keep their identity."""
    if type(value) not in (dict, list, set):
        return value
    copies = {} if copies is None else copies
    if id(value) not in copies:
        source: Any = value
        copy = copies[id(value)] = source.copy()
        if not isinstance(source, set):
            for key, item in source.items() if isinstance(source, dict) else enumerate(source):
                copy[key] = copy_containers(item, copies)
    result: T = copies[id(value)]
    return result
