"""The servers that all cases share, and a factory method for each kind of target."""

import itertools
import json
import os
import re
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, cached_property

import psycopg

from support import BUILD, php
from support.keeper import Keeper
from support.pgbouncer import PgBouncer
from support.postgres import Cluster
from support.service import Service, allocate_port, create_temp_directory, is_listening

from . import DIRECTORY
from .targets import FpmTarget, GunicornTarget, NewProcessTarget, WorkerTarget
from .workloads import SLEEP

BENCH_BINARY = BUILD / "rpool-bench"
PHP_OPTIONS = {"extensions": ["opcache", "mbstring", "ctype"]}
PHP_INI = {"memory_limit": -1, "include_path": "/usr/share/php"}


class DelayingProxy(Service):
    def __init__(self, target_port, microseconds):
        super().__init__()
        self.port = allocate_port()
        self.arguments = ["delay", self.port, target_port, microseconds]

    def build_command(self):
        return [BENCH_BINARY, *self.arguments]

    def is_ready(self):
        return is_listening(self.port)


@dataclass(frozen=True)
class ExpectedResults:
    row_counts: list
    result_text: str


class BenchmarkEnvironment(ExitStack):
    def __init__(self):
        super().__init__()
        for name in [name for name in os.environ if name.startswith("PG")]:
            del os.environ[name]
        settings = {"shared_buffers": "256MB", "synchronize_seqscans": "off", "max_wal_size": "8GB"}
        self.cluster = self.enter_context(Cluster(settings))
        self.cluster.run_sql((DIRECTORY / "schema.sql").read_text())
        self.cluster.run_sql("vacuum analyze")
        self._directory = create_temp_directory("bench")
        self._serial = itertools.count()
        self._expected = {}

    @cached_property
    def _delayed_port(self):
        return self.enter_context(DelayingProxy(self.cluster.port, 1000)).port

    def get_route_options(self, name):
        """Return the connection options for the route `name`: "tls", "1 ms" and so on, or None."""
        if name == "1 ms":
            return {"port": self._delayed_port}
        if name == "no busy_poll":
            return {"busy_poll": "off"}
        routes = {"tls": {"sslmode": "require"}, "unix": {"host": self.cluster.socket_dir}}
        return routes[name] if name else {}

    def get_expected_results(self, workload):
        """Return the reference results of `workload` in text format, fetched with psycopg."""
        if id(workload) not in self._expected:
            if workload.setup:
                self.cluster.run_sql(workload.setup)
            with self.cluster.connect(autocommit=False, prepare_threshold=None) as connection:
                results = [
                    self._execute_request(connection, workload, each) for each in workload.requests
                ]
                connection.rollback()
            counts = [sum(result.ntuples for result in request) for request in results]
            lines = (
                b"\t".join(result.get_value(row, column) for column in range(result.nfields))
                for result in results[0]
                for row in range(result.ntuples)
            )
            result_text = b"".join(line + b"\n" for line in lines).decode()
            self._expected[id(workload)] = ExpectedResults(counts, result_text)
        return self._expected[id(workload)]

    @staticmethod
    def _execute_request(connection, workload, statements):
        if workload.style in ("executemany", "copy_in"):
            return []
        results = []
        for sql, parameters, returns_rows in statements:
            if sql == SLEEP:
                continue
            cursor = connection.execute(
                _replace_placeholders(sql.replace("{n}", "0"), "%s"), parameters
            )
            if returns_rows:
                results.append(cursor.pgresult)
        return results

    def _write_spec(self, workload, placeholder, **fields):
        requests = [
            [(_replace_placeholders(sql, placeholder), *rest) for sql, *rest in statements]
            for statements in workload.requests
        ]
        fields |= {
            "requests": requests,
            "row_counts": self.get_expected_results(workload).row_counts,
        }
        fields |= {"style": workload.style, "unique": workload.unique}
        path = self._directory / f"{next(self._serial)}.json"
        path.write_text(json.dumps(fields))
        return path

    def _prepare_php(self, workload, driver, server, route):
        is_rpool = driver == "rpool"
        dsn = server.pdo_dsn("rpool" if is_rpool else "pgsql", **route)
        spec = self._write_spec(
            workload, "?", driver=driver, dsn=dsn, options=server.get_options(**route)
        )
        # Frameworks write their own "pgsql:" DSN.
        replaced = is_rpool and workload.style in ("doctrine", "illuminate")
        ini = PHP_INI | ({"rpool.replace_pgsql": 1} if replaced else {})
        return spec, PHP_OPTIONS | {"rpool": is_rpool, "ini": ini}

    def start_php(self, workload, driver, route=None, target_class=WorkerTarget):
        spec, options = self._prepare_php(
            workload, driver, self.cluster, self.get_route_options(route)
        )
        return target_class(php.build_command(DIRECTORY / "php/worker.php", spec, **options))

    def start_pgsql(self, workload, driver):
        """The same pg_* calls, on rpool or on ext/pgsql."""
        spec = self._write_spec(workload, "$", dsn=self.cluster.dsn())
        ini = PHP_INI | {"rpool.replace_pgsql": 1}
        options = {"ini": ini, "extensions": ["pgsql"], "rpool": driver == "rpool"}
        return WorkerTarget(php.build_command(DIRECTORY / "php/worker.php", spec, **options))

    def start_empty_php(self, rpool):
        """A PHP process that never connects."""
        return NewProcessTarget(php.build_command("""echo '""';""", rpool=rpool))

    def start_web(self, workload, driver, workers):
        spec, options = self._prepare_php(workload, driver, self.cluster, {})
        return FpmTarget(spec, workers, **options)

    def _create_pooler(self, driver, size, tls, pool_mode):
        """Return a keeper or a PgBouncer, the server to connect to, and the connection options."""
        sslmode = "require" if tls else "disable"
        if driver.endswith("rpool"):
            keeper = Keeper()
            route = {"keeper": keeper.socket, "max_size": size, "pool_mode": pool_mode}
            return keeper, self.cluster, route | {"sslmode": sslmode}
        settings = {"default_pool_size": size, "server_tls_sslmode": sslmode}
        pgbouncer = PgBouncer(self.cluster, **settings)
        return pgbouncer, pgbouncer, {"host": pgbouncer.socket_dir}

    def start_shared_web(self, workload, driver, workers, size, tls, pool_mode=None):
        """Workers that share `size` connections: through a keeper, or else PgBouncer."""
        pooler, server, route = self._create_pooler(driver, size, tls, pool_mode)
        if "." not in driver:
            spec, options = self._prepare_php(workload, driver, server, route)
            return FpmTarget(spec, workers, pooler, **options)
        # A keeper's limit is for the host, and a peer's pool is for one worker.
        fields = {"size": route.get("max_size", 1), "concurrency": 1}
        spec = self._write_spec(workload, "%s", driver=driver, dsn=server.dsn(**route), **fields)
        return GunicornTarget(spec, workers, pooler)

    def start_python(
        self,
        workload,
        driver,
        route=None,
        concurrency=1,
        size=1,
        target_class=WorkerTarget,
        **fields,
    ):
        spec = self._write_spec(
            workload,
            "$" if "asyncpg" in driver or "psqlpy" in driver else "%s",
            driver=driver,
            dsn=self.cluster.url(**self.get_route_options(route)),
            options=self.cluster.get_options(**self.get_route_options(route)),
            concurrency=concurrency,
            size=size,
            **fields,
        )
        return target_class([sys.executable, "-m", "bench.workers", spec])

    def start_baseline(self, workload, route=None):
        options = self.cluster.get_options(**self.get_route_options(route))
        return WorkerTarget(
            [BENCH_BINARY, "baseline", self._write_spec(workload, "$", options=options)]
        )

    def start_statistics(self):
        return WorkerTarget([BENCH_BINARY, "statistics"])

    def describe_versions(self):
        with self.cluster.connect() as connection:
            server = connection.info.parameter_status("server_version").split()[0]
        return f"PostgreSQL {server}, PHP {php.SYSTEM.version}, psycopg {psycopg.__version__}"


@cache
def _replace_placeholders(sql, placeholder):
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}" if placeholder == "$" else placeholder, sql)
