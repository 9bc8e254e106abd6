"""Pipeline blocks. Queueing and sending their statements is native."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ._generators import Steps, run, run_async
from ._replacement import format_repr
from ._rpool import BaseConnection, BasePipeline
from ._runtime import logger
from .errors import DatabaseError, Error, OperationalError
from .pq import PipelineStatus

if TYPE_CHECKING:
    from typing_extensions import Self

    from ._typing import Awaited


class PipelineCommon(BasePipeline):
    _depth = 0

    @classmethod
    def is_supported(cls) -> bool:
        return True

    @property
    def status(self) -> PipelineStatus:
        if not self._depth:
            return PipelineStatus.OFF
        return PipelineStatus.ABORTED if self._is_aborted else PipelineStatus.ON

    def _enter(self) -> Steps[None]:
        conn = self._connection
        if conn.closed:
            raise OperationalError("the connection is closed")
        if self._depth:
            yield self.sync()
        self._depth += 1
        conn._pipeline = self

    def _exit(self, error: BaseException | None) -> Steps[None]:
        try:
            # Otherwise a transaction block has closed the connection, and raised.
            if not self._connection._is_out_of_order:
                yield self.sync()
        except Error as sync_error:
            if error is None:
                raise
            logger.warning("error ignored at the end of a pipeline: %s", sync_error)
        finally:
            self._depth -= 1
            if not self._depth:
                self._connection._pipeline = None
                self._discard()

    def _call_after_sync(self, name: str, *args: Any) -> Any:
        """Native methods of the connection call this while statements are queued or unsynced."""
        return self._connection._run_steps(self._sync_and_call(name, args))

    def _sync_and_call(self, name: str, args: tuple[Any, ...]) -> Steps[Any]:
        conn = self._connection
        try:
            yield self._sync_and_commit() if name == "commit" else self.sync()
        except BaseException as error:
            if name == "__exit__":
                conn._release()
            # A rollback discards the failed statement's work in any case.
            if name != "rollback" or not isinstance(error, DatabaseError) or conn.closed:
                raise
        return (yield getattr(BaseConnection, name)(conn, *args))

    def _call_after_flush(self, method: Callable[..., Any], *args: Any) -> Any:
        """Native fetch methods call this while their cursor's statement is queued."""

        def steps() -> Steps[Any]:
            yield self._flush()
            return (yield method(*args))

        return self._connection._run_steps(steps())

    def __repr__(self) -> str:
        return format_repr(self, self._connection._format_status())


class Pipeline(PipelineCommon):
    """A block whose statements are queued until a fetch, `sync`, a commit or its end."""

    if TYPE_CHECKING:

        def sync(self) -> None: ...

    def __enter__(self) -> Self:
        run(self._enter())
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        run(self._exit(error))


class AsyncPipeline(PipelineCommon):
    """`Pipeline`, for asyncio."""

    if TYPE_CHECKING:

        def sync(self) -> Awaited[None]: ...

    async def __aenter__(self) -> Self:
        await run_async(self._enter())
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await run_async(self._exit(error))
