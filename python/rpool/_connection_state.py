"""The state that a setup callback leaves on a connection, restored at each later borrow.

SQLAlchemy's `connect` listeners and psycopg_pool's `configure` expect that state to last as long
as the connection, but rpool resets the session at each release. Only state is restored: the
callback's other SQL, such as an INSERT, runs once.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ._cursor import CursorCommon
from ._rpool import SessionSnapshot

_CHARACTERISTICS = ("isolation_level", "read_only", "deferrable")


class Recorder:
    """Records the SQL and command tags of a connection's cursors, until `stop`."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._statements: list[tuple[str, list[str]]] = []
        self._is_complete = True
        self._original_factory = connection.cursor_factory
        connection.cursor_factory = self._factory = self._wrap_factory(self._original_factory)

    def _wrap_factory(self, factory: Any) -> Any:
        recorder = self

        class RecordingCursor(factory):  # type: ignore[misc]
            def execute(self, query: Any, params: Any = None, **options: Any) -> Any:
                result = super().execute(query, params, **options)
                if not recorder._connection._is_async:
                    return recorder._record(result, query, params)

                async def record_result() -> Any:
                    return recorder._record(await result, query, params)

                return record_result()

            def executemany(self, *args: Any, **options: Any) -> Any:
                recorder._is_complete = False
                return super().executemany(*args, **options)

        return RecordingCursor

    def _record(self, cursor: CursorCommon, query: Any, params: Any) -> CursorCommon:
        sql = cursor.mogrify(query, params)
        tags = [result.statusmessage or "" for result in cursor._iter_results()]
        if tags:
            cursor._select_result(0)
        self._statements.append((sql, tags))
        return cursor

    @contextmanager
    def paused(self) -> Iterator[None]:
        count = len(self._statements)
        yield
        del self._statements[count:]

    def stop(self) -> list[tuple[str, list[str]]] | None:
        """Return each request's SQL and tags, or `None` if some SQL was not recorded."""
        if self._connection.cursor_factory is not self._factory:
            return None
        self._connection.cursor_factory = self._original_factory
        return self._statements if self._is_complete else None


class ConnectionState:
    """A connection's session state and its Python attributes."""

    def __init__(self, connection: Any, snapshot: SessionSnapshot | None) -> None:
        """`snapshot` is `None` if the callback left no session state."""
        self.snapshot = snapshot
        self._attributes = dict(vars(connection))
        names = ["autocommit", "row_factory", "cursor_factory"]
        names += (name for name in _CHARACTERISTICS if getattr(connection, name) is not None)
        self._properties = [(name, getattr(connection, name)) for name in names]
        # A copy, as the current borrower may register more conversions.
        self._properties.append(("adapters", connection.adapters.copy()))

    def restore_attributes(self, connection: Any) -> None:
        vars(connection).update(self._attributes)
        for name, value in self._properties:
            setattr(connection, name, value)
        if connection._notify_handlers:
            connection._set_has_notify_handlers(True)
