"""rpool's cursors, with the psycopg behaviour that Django relies on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import rpool

from .. import sql
from ._binding import split_parameters


class _DjangoCursor(rpool.Cursor[Any]):
    # Execution wrappers may have changed the query that Django passed.
    last_query: tuple[Any, Any] | None = None

    def execute(self, query: Any, params: Any = None, **options: Any) -> Any:

        self.last_query = (query, params)
        if params is None:
            # Raw SQL, which psycopg sends as a simple query too. The ORM always passes a tuple.
            options.setdefault("prepare", False)
        return super().execute(query, params, **options)

    def callproc(self, name: Any, args: Sequence[Any] | None = None) -> Sequence[Any] | None:
        function = sql.Identifier(name) if isinstance(name, str) else name
        arguments = sql.SQL(", ").join(map(sql.Literal, args or ()))
        self.execute(sql.SQL("SELECT * FROM {}({})").format(function, arguments))
        return args


class Cursor(_DjangoCursor, rpool.ClientCursor[Any]):
    """Django's default. It binds some of the ORM's parameters, and writes the rest into the SQL."""

    is_for_orm = False

    def execute(self, query: Any, params: Any = None, **options: Any) -> Any:
        if (
            self.is_for_orm
            and type(query) is str
            and type(params) in (tuple, list)
            and not (options or self.connection._pipeline)
            and (parts := split_parameters(query, params, self))
        ):
            self.last_query = (query, params)
            return self._execute_single(*parts, binds_on_server=True)
        return super().execute(query, params, **options)


class ServerBindingCursor(_DjangoCursor):
    """With `server_side_binding`, statements stay prepared from one request to the next."""


class ServerSideCursor(_DjangoCursor, rpool.ServerCursor[Any]):
    """The named cursor of `QuerySet.iterator()`."""

    def __init__(
        self, connection: rpool.Connection[Any], name: str, binds_on_server: bool, withhold: bool
    ) -> None:
        self._binding = "server" if binds_on_server else "client"
        super().__init__(connection, name, scrollable=False, withhold=withhold)
