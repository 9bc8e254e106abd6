"""How often a warm request waits for the server."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session

from support.clients import CATALOG_CHANGE_DELAY, WARM_UP_COUNT, create_client
from support.keeper import Keeper
from support.round_trips import RoundTripCounter

SELECT = "select name from item where id = %s"
CONNECT_TIME_SETTINGS = [
    "set names 'utf8'",
    "set time zone 'Asia/Tokyo'",
    'set search_path to "public"',
]
DJANGO_WORKER = """
import json, sys, django
from django.conf import settings
from django.core.signals import request_finished, request_started
from django.db import models, transaction

settings.configure(DATABASES={"default": json.loads(sys.argv[1])})
django.setup()

class Item(models.Model):
    name = models.TextField()
    class Meta:
        app_label, db_table = "shop", "item"

def read():
    assert Item.objects.get(id=1).name == "one"

def nest():
    with transaction.atomic():
        read()
    with transaction.atomic():
        assert Item.objects.filter(id=1).update(name="one") == 1

for line in sys.stdin:
    request_started.send(None)
    with transaction.atomic():
        globals()[line.strip()]()
    request_finished.send(None)
    print("done", flush=True)
"""


@pytest.fixture(params=["direct", "keeper"])
def counter(request, database):
    database.run_sql("create table item as select 1 as id, 'one' as name")
    with ExitStack() as stack:
        counter = stack.enter_context(RoundTripCounter(database))
        if request.param == "keeper":
            counter.via = {"keeper": stack.enter_context(Keeper()).socket}
        yield counter


def assert_round_trips(counter, run_request, expected):
    """The count is for two requests back to back, so that it includes the reset between them."""
    for _ in range(WARM_UP_COUNT):
        run_request()
    counter.assert_count(lambda: (run_request(), run_request()), 2 * expected, run_request)


def test_one_query_takes_one_round_trip(counter, driver):
    with create_client(driver, counter) as client:
        assert_round_trips(counter, lambda: client.run_request(SELECT, 1), 1)


def test_connect_time_settings_take_none(counter, driver):
    def run_request():
        with client.request():
            for sql in CONNECT_TIME_SETTINGS:
                client.execute(sql)
            assert client.fetch_scalar(SELECT, 1) == "one"
            assert client.fetch_scalar("select current_setting('TimeZone')") == "Asia/Tokyo"

    with create_client(driver, counter) as client:
        assert_round_trips(counter, run_request, 2)


def test_commit_is_awaited_only_after_a_write(counter, driver):
    with create_client(driver, counter) as client:
        for sql, expected in [
            (SELECT, 1),
            (f"{SELECT} for update", 2),
            ("update item set name = name where id = %s", 2),
            ("select pg_notify('channel', %s::text)::text", 2),
        ]:
            run_request = lambda sql=sql: client.run_request(sql, 1, transaction=True)  # noqa: E731
            assert_round_trips(counter, run_request, expected)


def test_statistics_count_the_round_trips(database, driver):
    with create_client(driver, database) as client:
        client.warm_up()
        before = client.get_stats()["round_trips"]
        with client.request():
            for _ in range(50):
                client.execute("select 1")
        # A catalog check that is due adds to it.
        assert 50 <= client.get_stats()["round_trips"] - before <= 53


def test_sqlalchemy_read_takes_one_round_trip(counter):
    def run_request():
        with Session(engine) as session:
            assert session.scalar(text("select name from item where id = :id"), {"id": 1}) == "one"

    engine = create_engine(counter.url().replace("postgresql", "postgresql+rpool", 1))
    assert_round_trips(counter, run_request, 1)
    for idle_seconds in (1.05, CATALOG_CHANGE_DELAY):
        counter.assert_count(run_request, 1, lambda seconds=idle_seconds: time.sleep(seconds))
    engine.dispose()


@pytest.mark.parametrize(("function", "expected"), [("read", 1), ("nest", 3)])
def test_django_atomic_block(counter, function, expected):
    def run_request():
        print(function, file=worker.stdin, flush=True)
        assert worker.stdout.readline() == "done\n"

    options = {name: str(value) for name, value in counter.get_options().items()}
    settings = {"ENGINE": "rpool.django", "NAME": options.pop("dbname")}
    settings |= {name.upper(): options.pop(name) for name in ("host", "port", "user", "password")}
    command = [sys.executable, "-c", DJANGO_WORKER, json.dumps(settings | {"OPTIONS": options})]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as worker:
        assert_round_trips(counter, run_request, expected)
