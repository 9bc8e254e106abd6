"""One interface to the Python and PHP drivers, so that a scenario is written once.

The drivers `psycopg` and `pdo_pgsql` open a new connection for each borrow, and so define the
expected results. RPOOL_DRIVERS=psycopg,pdo_pgsql runs a scenario on them; only its assertions on
rpool's statistics and warnings then fail.
"""

import json
import logging
import os
import select
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psycopg

import rpool

from . import php

DRIVERS = os.environ.get("RPOOL_DRIVERS", "python,php").split(",")
REFERENCE_DRIVERS = {"python": "psycopg", "php": "pdo_pgsql"}
POOL_OPTIONS = "max_size min_size idle_timeout statement_cache_size init_sql proxy keeper pool_mode"
REPLY_TIMEOUT = 60
# More than the 5 executions after which the server switches to a generic plan.
WARM_UP_COUNT = 9
# Just over the 2 seconds in which a catalog change by another client must apply.
CATALOG_CHANGE_DELAY = 2.05


class QueryError(Exception):
    def __init__(self, sqlstate, message):
        super().__init__(f"{sqlstate}: {message}")
        self.sqlstate = sqlstate


class Result(NamedTuple):
    column_names: list
    rows: list
    row_count: int


class Client:
    """Holds at most one connection, in autocommit mode unless `begin` was called.

    SQL uses `%s` placeholders. A database error raises `QueryError`.
    """

    @contextmanager
    def request(self, transaction=False):
        """Borrow for the block. With `transaction`, the block is a transaction that commits."""
        self.borrow()
        try:
            if transaction:
                self.begin()
            yield
            if transaction:
                self.commit()
        finally:
            self.release()

    def fetch_scalar(self, sql, *params):
        return self.execute(sql, *params).rows[0][0]

    def get_sqlstate(self, sql, *params):
        """Execute `sql`, and return the SQLSTATE of its error, or None."""
        try:
            self.execute(sql, *params)
        except QueryError as error:
            return error.sqlstate
        return None

    def run_request(self, sql, *params, transaction=False):
        """Execute `sql` in a request of its own, and return its first value, or None."""
        with self.request(transaction):
            rows = self.execute(sql, *params).rows
        return rows[0][0] if rows else None

    def warm_up(self, sql="select 1", *params):
        """Repeat a request until the catalog is analysed and `sql` is cached; return its value."""
        return [self.run_request(sql, *params) for _ in range(WARM_UP_COUNT)][-1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


@contextmanager
def _convert_errors():
    try:
        yield
    except (rpool.Error, psycopg.Error) as error:
        raise QueryError(error.sqlstate, str(error)) from error


class PsycopgClient(Client):
    def __init__(self, dsn):
        self.dsn = dsn
        self.connection = None

    @_convert_errors()
    def borrow(self):
        self.connection = psycopg.connect(self.dsn, autocommit=True, prepare_threshold=None)

    def release(self):
        self.connection.close()
        self.connection = None

    def begin(self):
        self.connection.autocommit = False

    @_convert_errors()
    def commit(self):
        try:
            self.connection.commit()
        finally:
            self.connection.autocommit = True

    @_convert_errors()
    def rollback(self):
        self.connection.rollback()
        self.connection.autocommit = True

    @_convert_errors()
    def execute(self, sql, *params):
        cursor = self.connection.execute(sql, params or None)
        column_names = [column[0] for column in cursor.description or []]
        return Result(column_names, cursor.fetchall() if column_names else [], cursor.rowcount)

    @_convert_errors()
    def execute_many(self, sql, param_sets):
        self.connection.cursor().executemany(sql, param_sets)

    def execute_simple(self, sql):
        return self.execute(sql)

    def run_script(self, sql):
        self.execute(sql)

    def close(self):
        if self.connection:
            self.release()


class _WarningRecorder(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.messages = []

    def emit(self, record):
        self.messages.append(record.getMessage())


class PythonClient(PsycopgClient):
    def __init__(self, dsn):
        super().__init__(dsn)
        with _convert_errors():
            self.pool = rpool.Pool(dsn)
        self._recorder = _WarningRecorder()
        logging.getLogger("rpool").addHandler(self._recorder)

    @_convert_errors()
    def borrow(self):
        self.connection = self.pool.borrow(autocommit=True)

    def release(self):
        self.pool.release(self.connection)
        self.connection = None

    def get_stats(self):
        return self.pool.stats()

    def list_warnings(self):
        return list(self._recorder.messages)

    def close(self):
        super().close()
        self.pool.close()
        logging.getLogger("rpool").removeHandler(self._recorder)


class PhpClient(Client):
    """A PHP process, in which a borrow is `new PDO`."""

    def __init__(self, dsn, env=None):
        self._log = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            php.build_command(
                Path(__file__).with_name("client.php"), dsn, rpool=dsn.startswith("rpool:")
            ),
            env=os.environ | (env or {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )

    def _call(self, command, sql=None, params=()):
        print(json.dumps([command, sql, params]), file=self._process.stdin, flush=True)
        if not select.select([self._process.stdout], [], [], REPLY_TIMEOUT)[0]:
            raise TimeoutError(f"PHP did not reply to {command} {sql!r} in {REPLY_TIMEOUT} s")
        line = self._process.stdout.readline()
        assert line, f"PHP exited: {self.list_warnings()}"
        reply = json.loads(line)
        if "error" in reply:
            raise QueryError(*reply["error"])
        return reply["result"]

    def _fetch_result(self, *arguments):
        column_names, rows, row_count = self._call(*arguments)
        return Result(column_names, [tuple(row) for row in rows], row_count)

    def borrow(self):
        self._call("borrow")

    def release(self):
        self._call("release")

    def begin(self):
        self._call("begin")

    def commit(self):
        self._call("commit")

    def rollback(self):
        self._call("rollback")

    def execute(self, sql, *params):
        return self._fetch_result("execute", sql.replace("%s", "?"), params)

    def execute_many(self, sql, param_sets):
        for params in param_sets:
            self.execute(sql, *params)

    def execute_simple(self, sql):
        """Execute `sql` with the simple query protocol."""
        return self._fetch_result("simple", sql)

    def run_script(self, sql):
        self._call("script", sql)

    def get_stats(self):
        return self._call("stats")

    def list_warnings(self):
        return Path(self._log.name).read_text().splitlines()

    def close(self):
        self._process.kill()
        self._process.communicate()
        self._log.close()


def create_client(driver, database, env=None, **options):
    """`max_size` defaults to 1, to force reuse. `env` is for a PHP process."""
    options = {"max_size": 1, "idle_timeout": 600} | options
    if driver in REFERENCE_DRIVERS.values():
        options |= dict.fromkeys(POOL_OPTIONS.split())
    match driver:
        case "python":
            return PythonClient(database.dsn(**options))
        case "psycopg":
            return PsycopgClient(database.dsn(**options))
        case "php":
            return PhpClient(database.pdo_dsn("rpool", **options), env)
        case "pdo_pgsql":
            return PhpClient(database.pdo_dsn("pgsql", **options), env)
    raise ValueError(f"unknown driver: {driver}")
