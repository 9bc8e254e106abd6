"""SQLAlchemy's tests of a dialect. `test_sqlalchemy.py` runs them in a process of their own."""

from sqlalchemy.testing import suite
from sqlalchemy.testing.suite import *  # noqa: F403


class ServerSideCursorsTest(suite.ServerSideCursorsTest):
    def _is_server_side(self, cursor):
        """The original goes through a list of drivers' names."""
        return bool(getattr(cursor, "name", None))
