"""Temporary PostgreSQL clusters. RPOOL_PG_BIN selects the installation."""

import itertools
import os
import shutil
import signal
import subprocess
from functools import cache
from pathlib import Path
from urllib.parse import quote, urlencode

import psycopg
import psycopg.sql
from psycopg.conninfo import make_conninfo

from . import ROOT, tls
from .service import (
    LOOPBACK,
    UNPRIVILEGED,
    Service,
    allocate_port,
    chown_to_service_user,
    create_temp_directory,
)
from .wait import wait_until

USER = "rpool"
PASSWORD = "open-sesame-7f3a"
HARNESS_APPLICATION_NAME = "test harness"

SETTINGS = {
    "listen_addresses": LOOPBACK,
    "max_connections": 300,
    "max_prepared_transactions": 20,
    "shared_buffers": "64MB",
    "dynamic_shared_memory_type": "mmap",
    "fsync": "off",
    "full_page_writes": "off",
    "autovacuum": "off",
    "jit": "off",
    "ssl": "on",
    "ssl_ca_file": "root.crt",
    "timezone": "UTC",
    "wal_keep_size": "128MB",
    "wal_retrieve_retry_interval": "100ms",
}
HBA = [
    "local all all scram-sha-256",
    "host all all 127.0.0.0/8 scram-sha-256",
    "host all all ::1/128 scram-sha-256",
    "host replication all 127.0.0.0/8 scram-sha-256",
]

_serial = itertools.count(1)


@cache
def get_bin_directory():
    if configured := os.environ.get("RPOOL_PG_BIN"):
        return Path(configured)
    installed = Path("/usr/lib/postgresql").glob("*/bin/postgres")
    return max(installed, key=lambda path: float(path.parts[-3])).parent


@cache
def install_postgres_18():
    """Install PostgreSQL 18 from conda-forge if it is missing, and return its bin directory."""
    return Path(subprocess.check_output([ROOT / "ci/conda.sh", "pg18"], text=True).strip()) / "bin"


def _run_tool(program, *arguments, cwd):
    command = [program, *arguments]
    completed = subprocess.run(
        command, cwd=cwd, capture_output=True, text=True, check=False, **UNPRIVILEGED
    )
    if completed.returncode:
        raise RuntimeError(f"{program} failed:\n{completed.stdout}{completed.stderr}")


@cache
def _create_template(bin_directory):
    """One initdb a process; copying its result is several times quicker."""
    directory = create_temp_directory("initdb")
    (directory / "password").write_text(PASSWORD)
    chown_to_service_user(directory)
    options = ["--no-sync", "--auth=scram-sha-256", "--pwfile=password", f"--username={USER}"]
    options += ["--encoding=UTF8", "--locale=C.UTF-8"]
    _run_tool(bin_directory / "initdb", *options, "data", cwd=directory)
    return directory / "data"


class Database:
    """Connection parameters in each format. Keywords add options; None removes one.

    `via` holds the options that `pytest --via` adds.
    """

    def __init__(self, port, dbname="postgres", socket_dir=None, via=None):
        self.host = LOOPBACK
        self.port = port
        self.user = USER
        self.password = PASSWORD
        self.dbname = dbname
        self.socket_dir = socket_dir
        self.via = dict(via or {})

    def replace(self, **attributes):
        """The same address with another `port`, `dbname`, `user`, `password` or `via`."""
        other = Database(self.port, self.dbname, self.socket_dir, self.via)
        other.user, other.password = self.user, self.password
        vars(other).update(attributes)
        return other

    def get_options(self, **extra):
        base = {key: getattr(self, key) for key in ("host", "port", "dbname", "user", "password")}
        merged = base | {"sslmode": "disable"} | self.via | extra
        if extra.get("keeper", True) is None and "pool_mode" not in extra:
            merged.pop("pool_mode", None)
        return {key: str(value) for key, value in merged.items() if value is not None}

    def dsn(self, **extra):
        return " ".join(self._format_pairs(extra))

    def plain_dsn(self, **extra):
        """For stock drivers: never names a keeper."""
        return self.dsn(**{"keeper": None} | extra)

    def pdo_dsn(self, prefix="rpool", **extra):
        if prefix == "pgsql":
            extra = {"keeper": None} | extra
        return f"{prefix}:" + ";".join(self._format_pairs(extra))

    def url(self, scheme="postgresql", **extra):
        options = self.get_options(**extra)
        user, password, host, port, dbname = (
            quote(options.pop(key, ""), safe="")
            for key in ("user", "password", "host", "port", "dbname")
        )
        userinfo = user + (f":{password}" if password else "")
        authority = (f"{userinfo}@" if userinfo else "") + host + (f":{port}" if port else "")
        query = f"?{urlencode(options, quote_via=quote)}" if options else ""
        return f"{scheme}://{authority}/{dbname}{query}"

    def get_environment(self):
        """Return the PG* environment variables for this database."""
        options = self.get_options(keeper=None)
        options["database"] = options.pop("dbname")
        return {f"PG{key.upper()}": value for key, value in options.items()}

    def _format_pairs(self, extra):
        for key, value in self.get_options(**extra).items():
            if not value or any(c.isspace() or c in "'\\;" for c in value):
                escaped = value.replace("\\", "\\\\").replace("'", "\\'")
                yield f"{key}='{escaped}'"
            else:
                yield f"{key}={value}"

    def connect(self, **extra):
        """An autocommit psycopg connection, which `list_backend_pids` does not count."""
        conninfo = make_conninfo(
            self.plain_dsn(sslmode="disable"), application_name=HARNESS_APPLICATION_NAME
        )
        return psycopg.connect(conninfo, **{"autocommit": True} | extra)

    def run_sql(self, text, params=None):
        """Run statements on a new connection, and return the last one's rows."""
        with self.connect() as connection:
            cursor = connection.execute(text, params)
            while cursor.nextset():
                pass
            return cursor.fetchall() if cursor.description else []

    def fetch_scalar(self, text, params=None):
        return self.run_sql(text, params)[0][0]

    def list_backend_pids(self):
        """The pids of this database's clients, apart from the harness's own."""
        rows = self.run_sql(
            "select pid from pg_stat_activity where datname = current_database()"
            " and backend_type = 'client backend' and application_name <> %s order by pid",
            [HARNESS_APPLICATION_NAME],
        )
        return [pid for (pid,) in rows]

    def find_backends_running(self, fragment):
        """The pids of the backends that are running SQL that contains `fragment`."""
        rows = self.run_sql(
            "select pid from pg_stat_activity where state = 'active' and pid <> pg_backend_pid()"
            " and datname = current_database() and strpos(query, %s) > 0",
            [fragment],
        )
        return [pid for (pid,) in rows]

    def kill_backends(self):
        """Terminate this database's clients, and wait until they are gone."""
        pids = self.list_backend_pids()
        if pids:
            self.run_sql("select pg_terminate_backend(pid) from unnest(%s::int[]) pid", [pids])
            wait_until(lambda: not set(pids) & set(self.list_backend_pids()))


class Cluster(Service, Database):
    """A server on a free loopback port, with TLS available and a SCRAM superuser.

    `settings` override postgresql.conf; `hba` lines come before the default ones.
    """

    stop_signal = signal.SIGQUIT
    unprivileged = True

    def __init__(self, settings=None, hba=(), *, primary=None, bin_directory=None):
        Service.__init__(self)
        Database.__init__(self, allocate_port(), socket_dir=self.directory)
        self.bin_directory = bin_directory or get_bin_directory()
        self.data = self.directory / "data"
        self.authority = tls.get_authority()
        self.root_certificate = self.authority.certificate
        self.settings = SETTINGS | (settings or {})
        self.hba = list(hba)
        if primary:
            chown_to_service_user(self.directory)
            options = ["--no-sync", "--checkpoint=fast", "--write-recovery-conf", "--pgdata=data"]
            source = primary.plain_dsn(sslmode="disable", application_name="standby")
            options.append(f"--dbname={source}")
            _run_tool(self.bin_directory / "pg_basebackup", *options, cwd=self.directory)
        else:
            shutil.copytree(_create_template(self.bin_directory), self.data)
        shutil.copy(self.root_certificate, self.data / "root.crt")
        self.use_certificate(*self.authority.issue("localhost", f"DNS:localhost,IP:{LOOPBACK}"))

    def use_certificate(self, certificate, key):
        """Serve this certificate from the next start or `configure` on."""
        shutil.copy(certificate, self.data / "server.crt")
        shutil.copy(key, self.data / "server.key")
        (self.data / "server.key").chmod(0o600)
        chown_to_service_user(self.directory)

    def configure(self, hba=None, **settings):
        """Change settings or the leading pg_hba.conf lines; a running server reloads them."""
        self.settings |= settings
        if hba is not None:
            self.hba = list(hba)
        address = {"port": self.port, "unix_socket_directories": self.socket_dir}
        lines = (f"{key} = '{value}'\n" for key, value in (address | self.settings).items())
        (self.data / "postgresql.conf").write_text("".join(lines))
        (self.data / "pg_hba.conf").write_text("\n".join([*self.hba, *HBA, ""]))
        if self.running:
            # The postmaster logs this, then reloads before it accepts anyone else.
            reloads = self.read_log().count("received SIGHUP")
            self.process.send_signal(signal.SIGHUP)
            wait_until(lambda: self.read_log().count("received SIGHUP") > reloads)

    def build_command(self):
        self.configure()
        return [self.bin_directory / "postgres", "-D", self.data]

    def is_ready(self):
        try:
            lines = (self.data / "postmaster.pid").read_text().splitlines()
        except FileNotFoundError:
            return False
        return len(lines) > 7 and int(lines[0]) == self.pid and lines[7].strip() == "ready"

    def stop(self, mode="fast", timeout=60):
        """Stop as pg_ctl would: "smart", "fast" or "immediate" (a crash)."""
        signals = {"smart": signal.SIGTERM, "fast": signal.SIGINT, "immediate": signal.SIGQUIT}
        return super().stop(signals[mode], timeout)

    def restart(self, mode="fast"):
        self.stop(mode)
        return self.start()

    def close(self):
        self.stop("immediate")
        super().close()

    def start_standby(self, settings=None, synchronous=False):
        """Start a streaming replica. Use it in a `with`, or close it."""
        inherited = self.settings | {"synchronous_standby_names": ""}
        replica = Cluster(
            inherited | (settings or {}), self.hba, primary=self, bin_directory=self.bin_directory
        ).start()
        if synchronous:
            self.configure(synchronous_standby_names="*")
        condition = "state = 'streaming'" + (" and sync_state = 'sync'" if synchronous else "")
        wait_until(lambda: replica.fetch_scalar("select count(*) from pg_stat_wal_receiver"))
        wait_until(
            lambda: self.fetch_scalar(f"select count(*) from pg_stat_replication where {condition}")
        )
        return replica

    def promote(self):
        if not self.fetch_scalar("select pg_promote()"):
            raise TimeoutError("the standby was not promoted")

    def create_database(self, name=None, clause=""):
        """A new database; `clause` is like "encoding 'LATIN1' locale 'C' template template0"."""
        name = name or f"test_{next(_serial)}"
        self.run_sql(f'create database "{name}" {clause}')
        return self.replace(dbname=name)

    def drop_database(self, database):
        with self.connect() as connection:
            prepared = connection.execute(
                "select gid from pg_prepared_xacts where database = %s", [database.dbname]
            )
            for (gid,) in prepared.fetchall():
                database.run_sql(psycopg.sql.SQL("rollback prepared {}").format(gid))
            # FORCE alone would sleep 100 ms for them.
            connection.execute(
                "select pg_terminate_backend(pid) from pg_stat_activity where datname = %s",
                [database.dbname],
            )
            connection.execute(f'drop database if exists "{database.dbname}" with (force)')
