"""Runs psycopg's and psycopg_pool's suites, on psycopg or under `replace_psycopg()`.

To run a part and see its failures, from `tests/`:

    ../build/venv/bin/python -m conformance.psycopg_runner rpool tests/test_sql.py -k literal
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from support import ROOT
from support.postgres import Cluster

from . import upstream_suites

SUITE = Path(__file__).with_name("psycopg_suite")

# libpq's wrapper and its wait functions, DNS, typing, and other servers and systems.
IGNORED_PATHS = [
    "pq",
    "test_generators.py",
    "test_waiting.py",
    "test_dns.py",
    "test_dns_srv.py",
    "test_conninfo_attempts.py",
    "test_conninfo_attempts_async.py",
    "test_typing.py",
    "crdb",
    "test_windows.py",
]


def run_suite(postgres, driver, arguments):
    """Return each test's outcome, and pytest's output. `driver` is "rpool" or "psycopg"."""
    fetch = [ROOT / "ci/debian-source.sh", "psycopg3", "trixie"]
    source = Path(subprocess.check_output(fetch, text=True).strip())
    database = postgres.create_database()
    with tempfile.TemporaryDirectory() as directory:
        # The source's root has directories named `psycopg` and `psycopg_pool`.
        for name in ("tests", "pyproject.toml"):
            subprocess.run(["cp", "-a", source / name, directory], check=True)
        report = Path(directory, "report.json")
        options = ["-p", "suite_plugin", "-p", "anyio.pytest_plugin", "-p", "pytest_timeout"]
        options += ["-p", "adapters_plugin"]
        options += ["-q", "--timeout=30", "--tb=native", "--continue-on-collection-errors"]
        options += ["-W", "ignore::pytest.PytestWarning", "-W", "ignore::DeprecationWarning"]
        options += [f"--ignore=tests/{path}" for path in IGNORED_PATHS]
        # With these variables, a connection string without a host also reaches the test server.
        environment = database.replace(via={}).get_environment() | {
            "PSYCOPG_TEST_DSN": database.plain_dsn(),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "RPOOL_SUITE_DRIVER": driver,
            "RPOOL_SUITE_REPORT": str(report),
            "PATH": f"{SUITE / 'bin'}{os.pathsep}{os.environ['PATH']}",
        }
        try:
            output = upstream_suites.run_in_subprocess(
                ["-m", "pytest", *options, *arguments],
                cwd=directory,
                path=[SUITE],
                report=report,
                env=environment,
            )
        finally:
            postgres.drop_database(database)
        return json.loads(report.read_text()), output


if __name__ == "__main__":
    with Cluster() as cluster:
        results, pytest_output = run_suite(cluster, sys.argv[1], sys.argv[2:])
    print(pytest_output)
    (ROOT / f"build/{sys.argv[1]}-outcomes.json").write_text(json.dumps(results))
