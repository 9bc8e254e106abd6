"""Transaction blocks, which nest by savepoints."""

from __future__ import annotations

from contextlib import suppress
from enum import Enum, IntEnum
from typing import TYPE_CHECKING, Any, cast

from ._generators import Steps, run, run_async
from ._runtime import logger
from .errors import DatabaseError, Error, ProgrammingError
from .pq import TransactionStatus
from .sql import Identifier

if TYPE_CHECKING:
    from typing_extensions import Self

    from ._connection import AsyncConnection, Connection, ConnectionCommon

# Seconds that a block waits for its interrupted query to end, before it retires the connection.
_CANCEL_TIMEOUT = 5.0


class IsolationLevel(IntEnum):
    READ_UNCOMMITTED = 1
    READ_COMMITTED = 2
    REPEATABLE_READ = 3
    SERIALIZABLE = 4


class Rollback(Exception):
    """Raise it in a block to roll back that block, or the enclosing `transaction`."""

    def __init__(self, transaction: Transaction | AsyncTransaction | None = None) -> None:
        self.transaction = transaction


class _TransactionCommon:
    class Status(str, Enum):
        NOT_STARTED = "not_started"
        ACTIVE = "active"
        COMMITTED = "committed"
        FAILED = "failed"
        ROLLED_BACK_EXPLICITLY = "rolled_back_explicitly"
        ROLLED_BACK_WITH_ERROR = "rolled_back_with_error"

    status = Status.NOT_STARTED

    def __init__(
        self,
        connection: ConnectionCommon,
        savepoint_name: str | None = None,
        force_rollback: bool = False,
    ) -> None:
        self._connection = connection
        self._savepoint_name = savepoint_name
        self.force_rollback = force_rollback
        self._depth = 0
        self._outermost = False
        self._enclosing_control: str | None = None

    @property
    def savepoint_name(self) -> str | None:
        return self._savepoint_name

    @property
    def _savepoint(self) -> str:
        return Identifier(self.savepoint_name or "").as_string()

    def _enter(self) -> Steps[None]:
        conn = self._connection
        if self._depth:
            raise TypeError("transaction blocks can be used only once")
        if conn._status == TransactionStatus.ACTIVE:
            yield conn._drain()
        self._outermost = conn._status == TransactionStatus.IDLE
        if not self._outermost and not self.savepoint_name:
            self._savepoint_name = f"_rpool_{conn._depth + 1}"
        try:
            if self._outermost:
                yield conn._begin()
            if self.savepoint_name:
                yield conn._run_command(f"SAVEPOINT {self._savepoint}")
        except BaseException:
            # Later statements would run in a transaction that is never committed.
            if self._outermost and conn._status != TransactionStatus.IDLE:
                conn.retire()
            raise
        self._depth = conn._depth = conn._depth + 1
        self.status = self.Status.ACTIVE
        self._enclosing_control, conn._controlled_by = conn._controlled_by, "a transaction block"

    def _exit(self, error: BaseException | None) -> Steps[bool]:
        conn = self._connection
        self.status = self.Status.FAILED
        if conn._is_out_of_order or (self._depth != conn._depth and not conn.closed):
            conn._is_out_of_order = True
            conn.retire()
            raise ProgrammingError(
                "transaction blocks ended out of order, so all were rolled back:"
                " do several tasks or threads share this connection?"
            )
        conn._depth -= 1
        conn._controlled_by = self._enclosing_control
        if conn._parked:
            return False
        if error is None and not self.force_rollback:
            yield from self._commit()
            self.status = self.Status.COMMITTED
            return False
        if not conn.closed:
            is_explicit = error is None or isinstance(error, Rollback)
            self.status = (
                self.Status.ROLLED_BACK_EXPLICITLY
                if is_explicit
                else self.Status.ROLLED_BACK_WITH_ERROR
            )
        yield from self._roll_back()
        return isinstance(error, Rollback) and error.transaction in (None, self)

    def _commit(self) -> Steps[None]:
        conn = self._connection
        try:
            if self._outermost:
                yield conn.commit()
            else:
                yield conn._run_command(f"RELEASE {self._savepoint}")
        except Error:
            # In a pipeline, this is where the errors of the block's statements are raised.
            if conn._pipeline and conn._status == TransactionStatus.INERROR:
                yield from self._roll_back()
            raise

    def _roll_back(self) -> Steps[None]:
        conn = self._connection
        if conn.closed:
            return
        conn._abort_transfer()
        try:
            if conn._pipeline:
                with suppress(DatabaseError):
                    yield conn._pipeline.sync()
            if conn._status == TransactionStatus.ACTIVE:
                yield conn._drain(_CANCEL_TIMEOUT)
            if self._outermost:
                yield conn.rollback()
            else:
                yield conn._run_command(f"ROLLBACK TO {self._savepoint}; RELEASE {self._savepoint}")
        except BaseException as rollback_error:
            # Otherwise a later commit could keep half of the block's work.
            conn.retire()
            if not isinstance(rollback_error, Error):
                raise
            logger.warning(
                "error in rollback of a transaction block; its connection was retired: %r",
                rollback_error,
            )


class Transaction(_TransactionCommon):
    """A block that commits at its end, or rolls back on an exception."""

    @property
    def connection(self) -> Connection[Any]:
        return cast("Connection[Any]", self._connection)

    def __enter__(self) -> Self:
        run(self._enter())
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return run(self._exit(error))


class AsyncTransaction(_TransactionCommon):
    """A block that commits at its end, or rolls back on an exception."""

    @property
    def connection(self) -> AsyncConnection[Any]:
        return cast("AsyncConnection[Any]", self._connection)

    async def __aenter__(self) -> Self:
        await run_async(self._enter())
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return await run_async(self._exit(error))
