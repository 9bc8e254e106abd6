"""The operations that the stock backend leaves to psycopg."""

from __future__ import annotations

from functools import cache
from typing import Any

from django.db.backends.postgresql import operations

from ..errors import Error


@cache
def _extend_compiler(base: Any) -> Any:
    def execute_sql(self: Any, *args: Any, **kwargs: Any) -> Any:
        connection = self.connection
        was_executing, connection.is_executing_orm_query = connection.is_executing_orm_query, True
        try:
            return base.execute_sql(self, *args, **kwargs)
        finally:
            connection.is_executing_orm_query = was_executing

    return type(base.__name__, (base,), {"execute_sql": execute_sql})


class DatabaseOperations(operations.DatabaseOperations):
    def compiler(self, compiler_name: str) -> Any:
        """Extends the class of `compiler_module`, which a subclass of the backend may change."""
        return _extend_compiler(super().compiler(compiler_name))

    def compose_sql(self, sql: Any, params: Any) -> str:
        with self.connection.cursor() as cursor:
            return str(cursor.mogrify(sql, params))

    def last_executed_query(self, cursor: Any, sql: Any, params: Any) -> str:
        try:
            return str(cursor.mogrify(*getattr(cursor, "last_query", None) or (sql, params)))
        except (Error, TypeError, ValueError):
            # The query has failed for the same reason, and that exception is propagating.
            return f"QUERY = {sql!r} - PARAMS = {params!r}"
