"""Fixtures for every suite. `--via` reruns a suite through a keeper."""

import os
import signal

import pytest

from support import php
from support.keeper import Keeper
from support.postgres import Cluster

# The developer's PG* variables must not direct a test to a real server.
for name in [name for name in os.environ if name.startswith("PG")]:
    del os.environ[name]

# A shell's background job ignores SIGINT, and so would every process that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption(
        "--via",
        choices=["direct", "keeper", "keeper-tls", "moves"],
        default="direct",
        help="how the `postgres` and `database` fixtures reach the server;"
        " `moves` is a keeper whose sessions"
        " change their connection at every point that permits it",
    )
    parser.addoption("--long", action="store_true", help="run the long tests, and only those")
    parser.addoption("--artifacts", help="the output directory of `make dist`, for tests/install")


def pytest_configure(config):
    config.addinivalue_line("markers", "direct: does not apply through a keeper")
    config.addinivalue_line("markers", "session_mode: needs an idle borrower to keep its backend")
    config.addinivalue_line("markers", "long: takes minutes; `make test-long` runs it")
    config.addinivalue_line("markers", "artifacts: needs --artifacts; `make test-dist` runs it")


def pytest_collection_modifyitems(config, items):
    def is_selected(item):
        if config.option.via != "direct" and item.get_closest_marker("direct"):
            return False
        if item.get_closest_marker("artifacts") and not config.option.artifacts:
            return False
        return bool(item.get_closest_marker("long")) == config.option.long

    config.hook.pytest_deselected(items=[item for item in items if not is_selected(item)])
    items[:] = filter(is_selected, items)


@pytest.fixture(scope="session")
def via(request):
    """The options that `--via` adds to connection strings; empty for a direct run."""
    if request.config.option.via == "direct":
        yield {}
        return
    with Keeper() as keeper, pytest.MonkeyPatch.context() as patch:
        patch.setitem(php.DEFAULT_INI, "rpool.keeper", keeper.socket)
        if request.config.option.via == "moves":
            patch.setenv("RPOOL_TEST_DISABLE", "attachment")
        tls = {"sslmode": "require"} if request.config.option.via == "keeper-tls" else {}
        yield {"keeper": keeper.socket} | tls


@pytest.fixture(autouse=True)
def apply_session_mode(request, monkeypatch):
    if request.node.get_closest_marker("session_mode") and (via := request.getfixturevalue("via")):
        monkeypatch.setitem(via, "pool_mode", "session")
        monkeypatch.setitem(php.DEFAULT_INI, "rpool.pool_mode", "session")


@pytest.fixture(scope="session")
def postgres(via):
    """The shared cluster. A test that stops or reconfigures a server makes its own `Cluster`."""
    with Cluster() as cluster:
        cluster.via = via
        yield cluster


@pytest.fixture
def database(postgres):
    """A new, empty database."""
    database = postgres.create_database()
    yield database
    postgres.drop_database(database)
