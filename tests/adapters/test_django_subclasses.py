"""Libraries that subclass the Django backend or read its connection parameters."""

import pytest

from support.process import run_python

PRELUDE = """
import os, sys, threading

import django
from django.conf import settings
from django.core.signals import request_finished, request_started
from django.db import connection, connections


def configure(engine, entry, **extra):
    entry = {"ENGINE": engine, "NAME": os.environ["PGDATABASE"]} | entry
    settings.configure(DATABASES={"default": entry}, **extra)
    django.setup()


def fetch_scalar(sql, wrapper=connection):
    with wrapper.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()[0]
"""

TENANTS = """
configure(
    "django_tenants.postgresql_backend",
    {"CONN_MAX_AGE": 600},
    ORIGINAL_BACKEND="rpool.django",
    TENANT_LIMIT_SET_CALLS=True,
    INSTALLED_APPS=["django.contrib.contenttypes"],
)
OWNER = "select name from owner"
wrappers = []


def query_tenant():
    connection.set_schema("tenant")
    assert fetch_scalar(OWNER) == "tenant"
    wrappers.append(connections["default"])
"""
RELEASES = {
    "request_finished": """
request_started.send(None)
query_tenant()
request_finished.send(None)
assert connection.connection is None
print(fetch_scalar(OWNER))
""",
    "fork": """
query_tenant()
if os.fork() == 0:
    print(fetch_scalar(OWNER), flush=True)
    os._exit(0)
os.wait()
""",
    "thread exit": """
thread = threading.Thread(target=query_tenant)
thread.start()
thread.join()
[wrapper] = wrappers
assert wrapper.connection is None
wrapper.inc_thread_sharing()
print(fetch_scalar(OWNER, wrapper))
""",
}

PSYCOPG = """
import psycopg
from rpool.django.base import Cursor


class CustomCursor(Cursor):
    pass


password, calls = os.environ.pop("PGPASSWORD"), []
options = {
    "application_name": "shop",
    "assume_role": os.environ["PGUSER"],
    "cursor_factory": CustomCursor,
    "init_sql": "set work_mem = '9MB'",
    "max_size": 1,
    "pool": {"timeout": 7},
}
configure("rpool.django", {"OPTIONS": options, "PASSWORD": lambda: calls.append(1) or password})

for _ in range(3):
    assert fetch_scalar("show work_mem") == "9MB"
    assert type(connection.cursor().cursor) is CustomCursor
    connection.close()
assert len(calls) == 1

with psycopg.connect(**connection.get_connection_params()) as conn:
    print(conn.execute("show application_name").fetchone()[0])
"""


def run_django(database, source):
    # Since Python 3.12, any fork with threads gives this warning.
    options = ["-W", "ignore:This process:DeprecationWarning"]
    process = run_python(*options, "-c", PRELUDE + source, env=database.get_environment())
    assert process.stderr == ""
    return process.stdout.strip()


@pytest.mark.direct
@pytest.mark.parametrize("release", RELEASES)
def test_django_tenants_sets_its_schema_again_after_a_release(database, release):
    database.run_sql(
        "create table owner as select 'public' as name;"
        "create schema tenant; create table tenant.owner as select 'tenant' as name"
    )
    assert run_django(database, TENANTS + RELEASES[release]) == "tenant"


@pytest.mark.direct
def test_psycopg_accepts_the_connection_params(database):
    assert run_django(database, PSYCOPG) == "shop"
