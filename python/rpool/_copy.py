"""COPY FROM STDIN and COPY TO STDOUT."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from operator import is_not
from typing import TYPE_CHECKING, Any

from ._generators import Steps, run, run_async
from ._rpool import HSTORE_PSEUDO_OID, Codec, CopyFormatter, Transfer
from .errors import Error, ProgrammingError

if TYPE_CHECKING:
    from typing_extensions import Self

    from ._typing import Buffer, Params, Query
    from .copy import AsyncWriter, Writer

# How long leaving a block with an exception waits for the cancelled COPY TO to end, in seconds.
_CANCEL_TIMEOUT = 5


class _CopyCommon:
    def __init__(
        self, cursor: Any, *, binary: bool | None = None, writer: Writer | AsyncWriter | None = None
    ) -> None:
        """Format rows for `writer`, without a statement. `cursor.copy()` runs one."""
        self.cursor = cursor
        self.connection = cursor.connection
        self._writer = writer
        self._binary = bool(binary)
        self._transfer: Transfer | None = None
        self._formatter: CopyFormatter | None = None
        self._lines: Iterator[bytes] = iter(())
        self._is_entered = False
        self._is_finished = False

    @classmethod
    def _for_statement(
        cls, cursor: Any, statement: Query, params: Params | None, writer: Any
    ) -> Self:
        copy = cls(cursor, writer=writer)
        copy._transfer = transfer = cursor._create_copy(cursor.mogrify(statement, params))
        if writer is None:
            # These replace the methods, so that a row costs no Python frame.
            vars(copy).update(write=transfer.write, write_row=transfer.write_row)
        return copy

    def __repr__(self) -> str:
        status = self.connection.info.transaction_status.name
        return f"<rpool.{type(self).__name__} [{status}] at {id(self):#x}>"

    @property
    def writer(self) -> Any:
        """The writer that was given, or else one that writes raw data to this COPY."""
        if self._writer is not None or self._is_finished:
            return self._writer
        from .copy import AsyncLibpqWriter, LibpqWriter

        self.cursor._copy_transfer = self._transfer
        return (AsyncLibpqWriter if isinstance(self, AsyncCopy) else LibpqWriter)(self.cursor)

    def set_types(self, types: Sequence[int | str]) -> None:
        """Set the columns' types, by name or OID. Without them, values are read as they are sent.

        Writing in binary format needs them unless each value's class implies its column's type.
        """
        registry = self.cursor.adapters.types
        is_writing_binary = self._binary and (self._transfer is None or self._transfer.sending)

        def resolve_type(key: int | str) -> tuple[int, str]:
            info = registry.get(key)
            if isinstance(key, int):
                return key, info.name if info and info.oid == key else ""
            if key == "hstore" and not info:
                return HSTORE_PSEUDO_OID, key
            # An unknown name may still have a loader, and text can be written without a type.
            return registry.get_oid(key) if info or is_writing_binary else 0, key

        target = self._get_formatter() if self._writer else self._get_transfer()
        target.set_types([resolve_type(key) for key in types])

    def _get_transfer(self) -> Transfer:
        if self._transfer is None:
            raise ProgrammingError("this Copy has no statement: use cursor.copy()")
        return self._transfer

    def _get_formatter(self) -> CopyFormatter:
        if self._writer is None or self._is_finished:
            raise ProgrammingError("there is no COPY FROM STDIN or writer to write to")
        if self._formatter is None:
            codec = Codec(self.cursor.adapters._conversions, self.connection, self._binary)
            self._formatter = codec.create_copy_formatter()
        return self._formatter

    def _start(self) -> Steps[Self]:
        if self._is_entered:
            raise TypeError("a COPY block can be entered only once")
        self._is_entered = True
        if self._transfer:
            yield self._transfer.start()
            self._binary = self._transfer.binary
            if self._writer and not self._transfer.sending:
                self._writer = None
            elif self._writer:
                self.cursor._copy_transfer = self._transfer
        return self

    def _write_block(self, data: bytes) -> Steps[None]:
        if data and self._writer:
            yield self._writer.write(data)

    def _read(self) -> Steps[bytes]:
        for line in self._lines:
            return line
        self._lines = iter((yield self._get_transfer().read()))
        return next(self._lines, b"")

    def _read_row(self) -> Steps[tuple[Any, ...] | None]:
        while line := (yield from self._read()):
            if (row := self._get_transfer().parse(line)) is not None:
                return row
        return None

    def _finish(self, error: BaseException | None) -> Steps[None]:
        if self._is_finished:
            return
        try:
            if self._writer:
                if error is None:
                    yield from self._write_block(self._get_formatter().finish())
                yield self._writer.finish(error)
        except BaseException as writer_error:
            error = writer_error
            raise
        finally:
            self._is_finished = True
            if self._transfer:
                vars(self.cursor).pop("_copy_transfer", None)
                yield from self._end_transfer(self._transfer, error)

    def _end_transfer(self, transfer: Transfer, error: BaseException | None) -> Steps[None]:
        try:
            if error is None:
                yield transfer.finish()
            elif isinstance(error, Exception):
                with suppress(Error):
                    if transfer.sending:
                        yield transfer.finish(f"the client raised {type(error).__name__}")
                    else:
                        transfer.abort()
                        yield self.connection._drain(_CANCEL_TIMEOUT)
        finally:
            transfer.abort()


class Copy(_CopyCommon):
    """A COPY in progress. Leaving the `with` block ends it, and an exception fails it."""

    def __enter__(self) -> Self:
        return run(self._start())

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.finish(error)

    def finish(self, exc: BaseException | None) -> None:
        """End the COPY, as leaving the `with` block does."""
        run(self._finish(exc))

    def write(self, buffer: Buffer | str) -> None:
        """Send data that is already formatted."""
        run(self._write_block(self._get_formatter().write(buffer)))

    def write_row(self, row: Sequence[Any]) -> None:
        run(self._write_block(self._get_formatter().write_row(row)))

    def read(self) -> bytes:
        """The next row as the server formatted it. Empty at the end."""
        return run(self._read())

    def read_row(self) -> tuple[Any, ...] | None:
        """The next row's values, or `None` at the end."""
        return run(self._read_row())

    def __iter__(self) -> Iterator[bytes]:
        return chain.from_iterable(self._iter_batches())

    def _iter_batches(self) -> Iterator[Iterable[bytes]]:
        while line := self.read():
            yield (line,)
            yield self._lines

    def rows(self) -> Iterator[tuple[Any, ...]]:
        rows: Iterator[Any] = map(self._get_transfer().parse, self)
        # The binary format's trailer is parsed as `None`.
        return filter(partial(is_not, None), rows) if self._binary else rows


class AsyncCopy(_CopyCommon):
    """`Copy`, for asyncio."""

    async def __aenter__(self) -> Self:
        await run_async(self._start())
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self.finish(error)

    async def finish(self, exc: BaseException | None) -> None:
        await run_async(self._finish(exc))

    def write(self, buffer: Buffer | str) -> Awaitable[None]:
        return run_async(self._write_block(self._get_formatter().write(buffer)))

    def write_row(self, row: Sequence[Any]) -> Awaitable[None]:
        return run_async(self._write_block(self._get_formatter().write_row(row)))

    async def read(self) -> bytes:
        return await run_async(self._read())

    async def read_row(self) -> tuple[Any, ...] | None:
        return await run_async(self._read_row())

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while first := await self.read():
            yield first
            for line in self._lines:
                yield line

    async def rows(self) -> AsyncIterator[tuple[Any, ...]]:
        parse = self._get_transfer().parse
        async for line in self:
            if (row := parse(line)) is not None:
                yield row
