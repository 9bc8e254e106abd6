"""The modules of Django's suite that exercise a database backend."""

import json
import uuid
from pathlib import Path

import pytest

from . import upstream_suites
from .django_expected_failures import EXPECTED_FAILURES, TRANSACTION_MODE_FAILURES

SUITE = Path(__file__).with_name("django_suite")
MODULES = [
    "aggregation",
    "backends",
    "bulk_create",
    "db_functions",
    "db_utils",
    "expressions",
    "introspection",
    "migrations",
    "model_fields",
    "postgres_tests",
    "queries",
    "raw_query",
    "schema",
    "select_for_update",
    "timezones",
    "transaction_hooks",
    "transactions",
]
BINDINGS = ["default", "server"]
RPOOL_ENGINE = "rpool.django"
PSYCOPG_ENGINE = "django.db.backends.postgresql"


def run_suite(postgres, engine, binding, directory, labels=MODULES):
    options = postgres.get_options(**({} if engine == RPOOL_ENGINE else {"keeper": None}))
    credentials = {name.upper(): options.pop(name) for name in ("host", "port", "user", "password")}
    del options["dbname"]
    if binding == "server":
        options["server_side_binding"] = True
    databases = {
        alias: credentials | {"ENGINE": engine, "NAME": uuid.uuid4().hex[:12], "OPTIONS": options}
        for alias in ("default", "other")
    }
    directory.mkdir(exist_ok=True)
    report = directory / "report.json"
    tests = upstream_suites.fetch_source("django") / "tests"
    upstream_suites.run_in_subprocess(
        [tests / "runtests.py", "--settings=suite_settings", "--parallel=1", "--noinput", *labels],
        cwd=tests,
        path=[SUITE],
        report=report,
        env={"SUITE_DATABASES": json.dumps(databases), "SUITE_REPORT": str(report)},
    )
    return json.loads(report.read_text())


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("binding", ["default", pytest.param("server", marks=pytest.mark.long)])
def test_django_suite_passes(postgres, binding, tmp_path):
    outcomes = run_suite(postgres, RPOOL_ENGINE, binding, tmp_path)
    expected_failures = EXPECTED_FAILURES | (TRANSACTION_MODE_FAILURES if postgres.via else {})
    # Django's suite can be older than the server; some tests then fail on any driver.
    if unexpected_failures := upstream_suites.get_failed_tests(outcomes) - expected_failures.keys():
        stock = run_suite(
            postgres,
            PSYCOPG_ENGINE,
            binding,
            tmp_path / "stock",
            labels=sorted(unexpected_failures),
        )
        outcomes |= dict.fromkeys(
            unexpected_failures & upstream_suites.get_failed_tests(stock), "skipped"
        )
    upstream_suites.assert_suite_results(outcomes, expected_failures, min_passed=3740)


@pytest.mark.long
@pytest.mark.parametrize("binding", BINDINGS)
def test_rpool_passes_every_test_that_psycopg_passes(postgres, binding, tmp_path):
    psycopg_passed, rpool_passed = (
        upstream_suites.get_passed_tests(run_suite(postgres, engine, binding, tmp_path / engine))
        for engine in (PSYCOPG_ENGINE, RPOOL_ENGINE)
    )
    print(f"psycopg passes {len(psycopg_passed)}, rpool {len(rpool_passed)}")
    assert psycopg_passed and psycopg_passed - rpool_passed <= EXPECTED_FAILURES.keys()
