"""The notifications of LISTEN."""

# With postponed annotations, NamedTuple would call `compile`, which slows the import by 3 ms.
from typing import NamedTuple


class Notify(NamedTuple):
    """A notification, and the process id of the backend that sent it."""

    channel: str
    payload: str
    pid: int


class PGnotify(NamedTuple):
    relname: bytes
    be_pid: int
    extra: bytes
