"""COPY, and the destinations that its data can be written to."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import IO, Any

from ._copy import AsyncCopy, Copy
from .abc import Buffer
from .errors import ProgrammingError

__all__ = [
    "AsyncCopy",
    "AsyncLibpqWriter",
    "AsyncQueuedLibpqWriter",
    "AsyncWriter",
    "Copy",
    "FileWriter",
    "LibpqWriter",
    "QueuedLibpqWriter",
    "Writer",
]


class Writer(ABC):
    """Receives the formatted data of a `Copy`, in blocks."""

    @abstractmethod
    def write(self, data: Buffer) -> None: ...

    def finish(self, exc: BaseException | None = None) -> None:  # noqa: B027
        """Called at the end of the COPY, with the exception that ended it, if any."""


class AsyncWriter(ABC):
    """`Writer`, for an `AsyncCopy`."""

    @abstractmethod
    async def write(self, data: Buffer) -> None: ...

    async def finish(self, exc: BaseException | None = None) -> None:  # noqa: B027
        """Called at the end of the COPY, with the exception that ended it, if any."""


class FileWriter(Writer):
    """Writes to a binary file, which it does not close."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file

    def write(self, data: Buffer) -> None:
        self.file.write(data)


class _ServerWriter:
    def __init__(self, cursor: Any) -> None:
        self.cursor = cursor
        self.connection = cursor.connection

    def _send(self, data: Buffer) -> Any:
        if not (transfer := getattr(self.cursor, "_copy_transfer", None)):
            raise ProgrammingError("the cursor has no COPY in progress")
        return transfer.write(data)


class LibpqWriter(_ServerWriter, Writer):
    """Writes to the COPY that `cursor.copy(writer=...)` started."""

    def write(self, data: Buffer) -> None:
        self._send(data)


class AsyncLibpqWriter(_ServerWriter, AsyncWriter):
    """`LibpqWriter`, for an `AsyncCopy`."""

    async def write(self, data: Buffer) -> None:
        await self._send(data)


class QueuedLibpqWriter(LibpqWriter):
    """The same as `LibpqWriter`: the socket's buffer is the queue."""


class AsyncQueuedLibpqWriter(AsyncLibpqWriter):
    """The same as `AsyncLibpqWriter`."""
