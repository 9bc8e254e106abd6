import itertools
import os
import traceback
import warnings

import django
import pytest
from django.conf import settings
from django.db import connections

_aliases = (f"db{number}" for number in itertools.count())


@pytest.fixture
def run_in_child():
    """Run a function in a forked child, and fail if it raises there."""

    def run(function):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            pid = os.fork()
        if pid == 0:
            try:
                function()
                os._exit(0)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0

    return run


@pytest.fixture
def role(database):
    """A role with no privileges, whose name needs quoting."""
    name = f'it\'s "{database.dbname}" 100%'
    database.run_sql('create role "{}"'.format(name.replace('"', '""')))
    return name


@pytest.fixture(scope="session")
def configure_django():
    if not settings.configured:
        settings.configure(INSTALLED_APPS=["django.contrib.postgres"], TIME_ZONE="UTC")
        django.setup()


@pytest.fixture(params=[None, True], ids=["default", "server"])
def add_database(request, database, configure_django):
    """Adds an entry to DATABASES, and returns its alias. Lower-case keywords are OPTIONS."""
    created = []

    def add(server=database, **extra):
        options = server.get_options() | {"server_side_binding": request.param}
        entry = {name.upper(): options.pop(name) for name in ("host", "port", "user", "password")}
        entry |= {"ENGINE": "rpool.django", "NAME": options.pop("dbname"), "OPTIONS": options}
        for name, setting in extra.items():
            (entry if name.isupper() else options)[name] = setting
        created.append(alias := next(_aliases))
        connections.settings[alias] = connections.configure_settings({"default": entry})["default"]
        return alias

    yield add
    for alias in created:
        connections[alias].close()
        connections[alias].close_pool()
        del connections[alias], connections.settings[alias]
