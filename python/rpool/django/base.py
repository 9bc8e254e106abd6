"""Django's PostgreSQL backend on rpool: a request borrows a connection, and its end releases it."""

from __future__ import annotations

from typing import Any, ClassVar

from django.core.exceptions import ImproperlyConfigured
from django.db.backends.base.base import NO_DB_ALIAS
from django.db.backends.postgresql import base
from django.db.backends.postgresql.psycopg_any import is_psycopg3

import rpool

from ..sql import Identifier
from . import _lifecycle
from ._adapters import get_django_adapters, set_cursor_time_zone
from ._cursors import Cursor, ServerBindingCursor, ServerSideCursor
from ._options import LazyPassword, get_rpool_options, translate_pool_options
from .creation import DatabaseCreation
from .features import DatabaseFeatures
from .operations import DatabaseOperations
from .schema import DatabaseSchemaEditor

__all__ = ["Cursor", "DatabaseWrapper", "ServerBindingCursor", "ServerSideCursor"]

if not is_psycopg3:
    raise ImproperlyConfigured("Django's own code needs psycopg 3: install rpool[django]")

_CURSORS = {base.Cursor: Cursor, base.ServerBindingCursor: ServerBindingCursor}


class DatabaseWrapper(base.DatabaseWrapper):
    Database = rpool
    SchemaEditorClass = DatabaseSchemaEditor
    creation_class = DatabaseCreation
    features_class = DatabaseFeatures
    ops_class = DatabaseOperations

    connection: Any

    # Set while a compiler of the ORM executes its SQL.
    is_executing_orm_query = False

    # The latest parameters and their pool, by alias. Django's test runner changes the parameters.
    _pools: ClassVar[dict[str, tuple[dict[str, Any], rpool.Pool[Any]]]] = {}

    @property
    def pool(self) -> rpool.Pool[Any]:
        return self._get_pool(self.get_connection_params())

    def _get_pool(self, conn_params: dict[str, Any]) -> rpool.Pool[Any]:
        params = self._build_pool_params(conn_params)
        cached = self._pools.get(self.alias)
        if cached is None or cached[0] != params or cached[1].closed:
            cached = self._pools[self.alias] = (params, rpool.Pool(**params))
        return cached[1]

    def close_pool(self) -> None:
        # With OPTIONS["pool"], a prefork worker calls this around every task, because psycopg's
        # pool does not survive a fork. rpool's does, and closing it would cost a login per task.
        if _lifecycle.is_called_by_celery_cleanup():
            return
        if cached := self._pools.pop(self.alias, None):
            cached[1].close()

    def get_connection_params(self) -> dict[str, Any]:
        """Return arguments for `psycopg.connect`, to which some libraries pass them."""
        params: dict[str, Any] = super().get_connection_params()
        options = self.settings_dict["OPTIONS"]
        if options.get("pool") and self.settings_dict["CONN_MAX_AGE"] != 0:
            raise ImproperlyConfigured("Pooling doesn't support persistent connections.")
        for name in get_rpool_options(options):
            del params[name]
        if callable(params.get("password")):
            params["password"] = LazyPassword(params["password"])
        if "cursor_factory" in options:
            binds_on_server = options.get("server_side_binding") is True
            params["cursor_factory"] = base.ServerBindingCursor if binds_on_server else base.Cursor
        return params

    def _build_pool_params(self, conn_params: dict[str, Any]) -> dict[str, Any]:
        """Convert the result of `get_connection_params` to the arguments of `rpool.Pool`."""
        options = self.settings_dict["OPTIONS"]
        params = get_rpool_options(options) | conn_params
        if isinstance(params.get("password"), LazyPassword):
            params["password"] = params["password"].function
        # Django's default of None would disable the statement cache.
        if "prepare_threshold" not in options:
            params.pop("prepare_threshold", None)
        factory = params.get("cursor_factory", base.Cursor)
        if factory in _CURSORS:
            factory = options.get("cursor_factory", factory)
        params["cursor_factory"] = _CURSORS.get(factory, factory)
        params["context"] = get_django_adapters(naive=self.timezone is None)
        params |= translate_pool_options(options.get("pool"))
        if self.alias == NO_DB_ALIAS:
            params["min_size"] = 0
        # The reset restores both without a round trip, unless a subclass configures them itself.
        cls, role = type(self), options.get("assume_role")
        if self.timezone_name and cls._configure_timezone is DatabaseWrapper._configure_timezone:
            params["timezone"] = self.timezone_name
        if role and cls._configure_role is DatabaseWrapper._configure_role:
            set_role = f"SET ROLE {Identifier(role).as_string()}"
            params["init_sql"] = f"{set_role}; {params.get('init_sql') or ''}"
        return params

    def get_new_connection(self, conn_params: dict[str, Any]) -> rpool.Connection[Any]:
        isolation_level = self.settings_dict["OPTIONS"].get("isolation_level")
        try:
            self.isolation_level = base.IsolationLevel(
                base.IsolationLevel.READ_COMMITTED if isolation_level is None else isolation_level
            )
        except ValueError:
            raise ImproperlyConfigured(
                f"Invalid transaction isolation level {isolation_level} specified. "
                "Use one of the psycopg.IsolationLevel values."
            ) from None
        _lifecycle.track_wrapper(self)
        self._borrow_time_zone = self.timezone
        connection = self._get_pool(conn_params).borrow()
        if isolation_level is not None:
            connection.isolation_level = self.isolation_level
        return connection

    def init_connection_state(self) -> None:
        super(base.DatabaseWrapper, self).init_connection_state()
        if self._configure_connection(self.connection) and not self.get_autocommit():
            self.connection.commit()

    def _configure_role(self, connection: Any) -> bool:
        if type(self)._configure_role is DatabaseWrapper._configure_role:
            return False
        return bool(super()._configure_role(connection))

    def ensure_timezone(self) -> bool:
        return self.connection is not None and self._configure_timezone(self.connection)

    def _close(self) -> None:
        if self.connection is not None:
            self.connection.close()
        if self.alias == NO_DB_ALIAS:
            self.close_pool()

    def close_if_health_check_failed(self) -> None:
        # rpool validates at each borrow. This check is for connections held outside requests.
        super(base.DatabaseWrapper, self).close_if_health_check_failed()

    def create_cursor(self, name: str | None = None) -> Any:
        connection = self.connection
        if not name:
            cursor = connection.cursor()
            if self.is_executing_orm_query and isinstance(cursor, Cursor):
                options = self.settings_dict["OPTIONS"]
                cursor.is_for_orm = options.get("server_side_binding") is not False
        else:
            binds_on_server = self.settings_dict["OPTIONS"].get("server_side_binding") is True
            cursor = ServerSideCursor(connection, name, binds_on_server, connection.autocommit)
        # Tests override the settings while they hold a connection.
        if self.timezone is not self._borrow_time_zone:
            set_cursor_time_zone(self.timezone, cursor)
        return cursor

    def is_usable(self) -> bool:
        try:
            return bool(super().is_usable())
        except rpool.Error:
            return False
