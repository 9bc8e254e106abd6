"""A pytest plugin for psycopg's suite: it deselects tests, and writes each test's outcome."""

import builtins
import functools
import gc
import json
import os
import re
import warnings
import zoneinfo
from collections import deque
from types import SimpleNamespace

import pytest

# Tests that resolve or connect to an address other than the test server's.
EXTERNAL_FIXTURES = {"fake_resolve", "fail_resolve"}
EXTERNAL_TESTS = re.compile(r"test_module\.py::test_connect\b|::test_connect_badargs")

# Tests that open a raw libpq connection, load libpq, or run mypy.
EXCLUDED_FIXTURES = EXTERNAL_FIXTURES | {"pgconn", "libpq", "mypy"}

# The fixtures need these: psycopg 3.3 has dropped the first three, and rpool has no `crdb`.
FALLBACKS = {
    "cache": functools.cache,
    "Deque": deque,
    "ZoneInfo": zoneinfo.ZoneInfo,
    "CrdbConnection": SimpleNamespace(is_crdb=lambda connection: False),
}

original_import = builtins.__import__
outcomes = {}


def create_placeholder(qualified_name):
    def fail(cls, *args, **kwargs):
        raise ImportError(f"{qualified_name} is not available")

    return type("Placeholder", (), {"__new__": fail})


def import_with_placeholders(name, globals=None, locals=None, fromlist=(), level=0):
    """A missing name fails the tests that use it, and not every test of the importing module."""
    importer = (globals or {}).get("__name__", "")
    if level or not (fromlist and name.startswith("psycopg") and importer.startswith("tests")):
        return original_import(name, globals, locals, fromlist, level)
    try:
        module = original_import(name, globals, locals, fromlist)
    except ModuleNotFoundError:
        module = None
    defaults = {
        attribute: FALLBACKS.get(attribute) or create_placeholder(f"{name}.{attribute}")
        for attribute in fromlist
    }
    return SimpleNamespace(**{key: getattr(module, key, value) for key, value in defaults.items()})


builtins.__import__ = import_with_placeholders

if os.environ["RPOOL_SUITE_DRIVER"] == "rpool":
    from rpool._psycopg_pool_base import PoolCommon

    # The pool's tests take the lengths of these private queues.
    PoolCommon._waiting = property(lambda pool: range(pool.get_stats()["requests_waiting"]))
    PoolCommon._pool = property(lambda pool: range(pool.get_stats()["pool_available"]))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    builtins.__import__ = original_import
    items[:] = [
        item
        for item in items
        if not EXCLUDED_FIXTURES & set(item.fixturenames) and not EXTERNAL_TESTS.search(item.nodeid)
    ]


def pytest_runtest_setup(item):
    # Otherwise the test records the warning about a connection that an earlier one leaked.
    if "recwarn" in item.fixturenames:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ResourceWarning)
            gc.collect()


def pytest_collectreport(report):
    if report.failed:
        outcomes[report.nodeid] = report.longreprtext


def pytest_runtest_logreport(report):
    test = report.nodeid.removeprefix("tests/")
    if outcomes.get(test, "passed") == "passed":
        outcomes[test] = report.longreprtext or "failed" if report.failed else report.outcome


def pytest_sessionfinish():
    with open(os.environ["RPOOL_SUITE_REPORT"], "w") as report:
        json.dump(outcomes, report)
