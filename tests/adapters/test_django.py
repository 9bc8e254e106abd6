"""Django's requests borrow from rpool and release to it."""

import asyncio
import gc
import threading
from contextlib import contextmanager
from datetime import date, datetime, timezone
from zoneinfo import ZoneInfo

import psycopg.sql
import pytest
from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django import db
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import request_finished, request_started
from django.db import connections, transaction
from django.test import override_settings
from django.test.utils import CaptureQueriesContext
from psycopg.types.json import Jsonb
from psycopg.types.multirange import Multirange
from psycopg.types.range import Range

import rpool
from support.pgbouncer import PgBouncer
from support.wait import wait_until

PID_SQL = "select pg_backend_pid()"
pytestmark = pytest.mark.usefixtures("configure_django")


@contextmanager
def request_scope():
    request_started.send(None)
    try:
        yield
    finally:
        request_finished.send(None)


def fetch_django_scalar(alias, sql, params=None):
    with connections[alias].cursor() as cursor:
        cursor.execute(sql, params)
        return cursor.fetchone()[0] if cursor.description else None


def fetch_in_request(alias, sql=PID_SQL, params=None):
    with request_scope():
        return fetch_django_scalar(alias, sql, params)


@pytest.mark.parametrize("max_age", [0, 600, None])
def test_requests_reuse_backend_without_session_state(add_database, database, max_age):
    alias = add_database(max_size=1, CONN_MAX_AGE=max_age)
    with request_scope():
        pid, cursor = fetch_django_scalar(alias, PID_SQL), connections[alias].cursor()
        fetch_django_scalar(alias, "select pg_advisory_lock(7); set work_mem = '77MB'")
    assert connections[alias].connection is None
    with request_scope():
        assert fetch_django_scalar(alias, PID_SQL) == pid
        assert fetch_django_scalar(alias, "show work_mem") != "77MB"
        assert database.fetch_scalar("select pg_try_advisory_lock(7)")
        with pytest.raises(db.OperationalError, match="closed"):
            cursor.execute("select 1")


def test_raw_cursor_uses_statement_cache_only_with_server_side_binding(add_database):
    alias = add_database(max_size=1)
    assert [fetch_in_request(alias, "select %s + 1", [n]) for n in range(9)] == [*range(1, 10)]
    stats = connections[alias].pool.stats
    if connections[alias].features.uses_server_side_binding:
        wait_until(lambda: fetch_in_request(alias, "select %s + 1", [1]) and stats()["cache_hits"])
    else:
        assert stats()["cache_hits"] == 0


def test_abandoned_transaction_is_rolled_back(add_database, database):
    database.run_sql("create table item (id int)")
    alias = add_database(max_size=1)
    with request_scope():
        transaction.set_autocommit(False, using=alias)
        fetch_django_scalar(alias, "insert into item values (1)")
    fetch_in_request(alias, "insert into item values (2)")
    assert database.run_sql("select id from item") == [(2,)]


def test_time_zone_and_role_apply_after_reset(add_database, role):
    zone = "Asia/Kolkata"
    alias = add_database(
        max_size=1, TIME_ZONE=zone, assume_role=role, init_sql="set work_mem = '9MB'"
    )
    for _ in range(3):
        with request_scope():
            assert fetch_django_scalar(alias, "select current_user") == role
            assert fetch_django_scalar(alias, "show work_mem") == "9MB"
            timestamp = fetch_django_scalar(alias, "select '2020-01-01 12:00'::timestamptz")
            assert timestamp.isoformat() == "2020-01-01T12:00:00+05:30"
            assert timestamp.tzinfo is ZoneInfo(zone)
            fetch_django_scalar(alias, "reset role; set time zone 'America/Lima'")


def test_datetimes_are_naive_and_local_without_use_tz(add_database):
    with override_settings(USE_TZ=False, TIME_ZONE="Asia/Kolkata"):
        alias = add_database()
        local = datetime(2020, 1, 1, 5, 30, 0, 250000)
        timestamp = "'2020-01-01 00:00:00.25Z'::timestamptz"
        for _ in range(4):
            assert fetch_in_request(alias, f"select {timestamp}", ()) == local
        assert fetch_in_request(alias, f"select array[tstzrange({timestamp}, null)]") == [
            Range(local, None)
        ]


@pytest.mark.direct
def test_time_zone_applies_behind_pgbouncer(add_database, database):
    with PgBouncer(database) as proxy:
        alias = add_database(proxy, TIME_ZONE="Asia/Kolkata")
        assert [fetch_in_request(alias, "show timezone") for _ in range(2)] == ["Asia/Kolkata"] * 2


def test_isolation_level_applies_in_every_request(add_database):
    alias = add_database(isolation_level=psycopg.IsolationLevel.SERIALIZABLE)
    for _ in range(2):
        with request_scope(), transaction.atomic(using=alias):
            assert fetch_django_scalar(alias, "show transaction_isolation") == "serializable"


@pytest.mark.session_mode
def test_lost_connection_is_replaced(add_database, database):
    alias = add_database()
    fetch_in_request(alias)
    database.kill_backends()
    with request_scope():
        assert fetch_django_scalar(alias, "select 1") == 1
        database.kill_backends()
        with pytest.raises(db.OperationalError), transaction.atomic(using=alias):
            fetch_django_scalar(alias, "select 1")
    with request_scope():
        assert fetch_django_scalar(alias, "select 2") == 2
        database.kill_backends()
        assert not connections[alias].is_usable()
    assert fetch_in_request(alias, "select 3") == 3


def test_psycopg_pool_options_are_translated_or_rejected(add_database):
    alias = add_database(pool={"min_size": 1, "max_size": 1, "timeout": 2, "num_workers": 2})
    fetch_django_scalar(alias, PID_SQL)
    with pytest.raises(db.OperationalError) as raised:
        connections[alias].copy().ensure_connection()
    assert isinstance(raised.value.__cause__, rpool.PoolTimeout)
    with pytest.raises(ImproperlyConfigured, match=r"configure.*init_sql"):
        fetch_in_request(add_database(pool={"configure": print}))


def test_thread_exit_releases_connection(add_database):
    alias, pids = add_database(max_size=1, borrow_timeout=10), []
    gc.disable()
    try:
        for _ in range(3):
            thread = threading.Thread(
                target=lambda: pids.append(fetch_django_scalar(alias, PID_SQL))
            )
            thread.start()
            thread.join()
    finally:
        gc.enable()
    assert pids == pids[:1] * 3


@pytest.mark.parametrize("max_age", [0, 600])
def test_asgi_requests_share_pool(add_database, max_age):
    alias = add_database(max_size=2, CONN_MAX_AGE=max_age)

    async def run_request():
        async with ThreadSensitiveContext():
            await request_started.asend(None)
            pid = await sync_to_async(fetch_django_scalar)(alias, PID_SQL)
            await request_finished.asend(None)
            return pid

    async def run_requests():
        return await asyncio.gather(*(run_request() for _ in range(20)))

    assert len(set(asyncio.run(run_requests()))) <= 2


def test_forked_child_uses_own_connection(add_database, database, run_in_child):
    database.run_sql("create table item (id int)")
    alias = add_database()
    pid = fetch_django_scalar(alias, PID_SQL)

    @run_in_child
    def _():
        assert fetch_django_scalar(alias, PID_SQL) != pid

    with transaction.atomic(using=alias):
        fetch_django_scalar(alias, "insert into item values (1)")

        @run_in_child
        def _():
            with pytest.raises(db.Error):
                fetch_django_scalar(alias, "insert into item values (2)")

    assert fetch_django_scalar(alias, PID_SQL) == pid
    assert database.run_sql("select id from item") == [(1,)]


@pytest.mark.direct
def test_close_pool_closes_connections(add_database, database):
    alias = add_database()
    fetch_in_request(alias)
    connections[alias].close_pool()
    wait_until(lambda: not database.list_backend_pids())
    assert fetch_in_request(alias, "select 1") == 1


def test_psycopg_types_and_sql_composition_work(add_database, database):
    database.run_sql("create extension hstore; create extension citext")
    alias, sql = add_database(), psycopg.sql
    for _ in range(2):
        with request_scope():
            assert fetch_django_scalar(alias, "select %s::hstore", [{"a": None}]) == {"a": None}
            assert fetch_django_scalar(alias, "select array['a']::citext[]") == ["a"]
    assert fetch_django_scalar(alias, "select %s", [Jsonb({"a": 1})]) == '{"a": 1}'
    utc = Range(datetime(2020, 1, 2, tzinfo=timezone.utc), None)
    assert fetch_django_scalar(alias, "select %s", [utc]) == utc
    fetch_django_scalar(alias, "set datestyle = 'SQL, DMY'")
    days = Multirange([Range(date(2020, 1, 2), date(2020, 3, 4))])
    assert fetch_django_scalar(alias, "select %s", [days]) == days
    query = sql.SQL("select {} || {} as {}").format("it's ", sql.Placeholder(), sql.Identifier("%"))
    assert fetch_django_scalar(alias, query, ["100%"]) == "it's 100%"
    with pytest.raises(db.ProgrammingError, match="cannot adapt type 'object'"):
        fetch_django_scalar(alias, "select %s", [object()])


def test_errors_are_wrapped_and_queries_are_logged(add_database, database):
    database.run_sql("create table item (id int primary key, name text)")
    alias = add_database()
    insert = "insert into item values (%s, %s)"
    with CaptureQueriesContext(connections[alias]) as log:
        fetch_django_scalar(alias, insert, [1, "it's"])
        with pytest.raises(db.IntegrityError) as raised:
            fetch_django_scalar(alias, insert, [1, None])
        with pytest.raises(db.DataError, match="NUL"):
            fetch_django_scalar(alias, insert, [2, "a\0b"])
    assert raised.value.__cause__.diag.constraint_name == "item_pkey"
    assert [entry["sql"] for entry in log][:2] == [insert % (1, "'it''s'"), insert % (1, "NULL")]


def test_test_database_is_created_cloned_and_dropped(add_database, postgres):
    alias = add_database()
    wrapper, name = connections[alias], connections[alias].settings_dict["NAME"]
    exists = "select count(*) from pg_database where datname like %s"
    for keepdb in (False, True, False):
        created = wrapper.creation._create_test_db(verbosity=0, autoclobber=True, keepdb=keepdb)
        wrapper.settings_dict["NAME"] = created
        assert fetch_in_request(alias, "select current_database()") == f"test_{name}"
        wrapper.settings_dict["NAME"] = name
    wrapper.settings_dict["NAME"] = created
    fetch_in_request(alias)
    wrapper.creation.clone_test_db("copy", verbosity=0)
    assert postgres.fetch_scalar(exists, [f"{created}%"]) == 2
    fetch_in_request(alias)
    wrapper.creation.destroy_test_db(verbosity=0, suffix="copy")
    wrapper.creation.destroy_test_db(verbosity=0)
    assert postgres.fetch_scalar(exists, [f"{created}%"]) == 0
