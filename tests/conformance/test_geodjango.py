"""GeoDjango's own tests on PostGIS, with its stock backend under `replace_psycopg()`."""

import json
import uuid

import pytest

from . import upstream_suites
from .test_django import SUITE

MODULES = ["gis_tests.geoapp", "gis_tests.geogapp", "gis_tests.rasterapp"]
REPLACING_LAUNCHER = """
import runpy, sys
import rpool

rpool.replace_psycopg()
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_suite(postgres, directory, *, replace, binding, labels):
    options = postgres.get_options(**({} if replace else {"keeper": None}))
    database = {name.upper(): options.pop(name) for name in ("host", "port", "user", "password")}
    del options["dbname"]
    database["ENGINE"] = "django.contrib.gis.db.backends.postgis"
    database["OPTIONS"] = options | {"server_side_binding": binding == "server"}
    databases = {
        alias: database | {"NAME": uuid.uuid4().hex[:12]} for alias in ("default", "other")
    }
    report = directory / f"report-{replace}.json"
    tests = upstream_suites.fetch_source("django") / "tests"
    command = [tests / "runtests.py", "--settings=suite_settings", "--parallel=1", "--noinput"]
    output = upstream_suites.run_in_subprocess(
        [*(["-c", REPLACING_LAUNCHER] if replace else []), *command, *labels],
        cwd=tests,
        path=[SUITE, tests],
        report=report,
        env={"SUITE_DATABASES": json.dumps(databases), "SUITE_REPORT": str(report)},
    )
    assert output.count("Destroying test database") == output.count("Creating test database") > 0
    assert "being accessed by other users" not in output
    return json.loads(report.read_text())


def test_geodjango_suite_passes(postgres, tmp_path):
    outcomes = run_suite(postgres, tmp_path, replace=True, binding="client", labels=MODULES)
    upstream_suites.assert_suite_results(outcomes, {}, min_passed=135)


@pytest.mark.long
@pytest.mark.parametrize("binding", ["client", "server"])
def test_rpool_passes_every_gis_test_that_psycopg_passes(postgres, binding, tmp_path):
    psycopg_passed, rpool_passed = (
        upstream_suites.get_passed_tests(
            run_suite(postgres, tmp_path, replace=replace, binding=binding, labels=["gis_tests"])
        )
        for replace in (False, True)
    )
    print(f"psycopg passes {len(psycopg_passed)}, rpool {len(rpool_passed)}")
    assert psycopg_passed and psycopg_passed <= rpool_passed
