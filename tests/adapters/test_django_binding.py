"""The ORM's queries use the statement cache, with the results of client-side binding."""

import uuid
from datetime import datetime, timezone
from decimal import Decimal

import pytest
from django.db import connections, models
from django.db.models import Count, Exists, F, OuterRef, Value
from django.db.models.expressions import RawSQL
from django.db.models.functions import Concat
from django.test.utils import CaptureQueriesContext

from rpool.django._binding import split_parameters
from support.wait import wait_until

from .test_django import fetch_django_scalar

MOMENT = datetime(2020, 1, 2, 3, 4, 5, tzinfo=timezone.utc)
KEY = uuid.UUID(int=7)

default_binding = pytest.mark.parametrize("add_database", [None], indirect=True)


@pytest.fixture(scope="module")
def product_model(configure_django):
    class Product(models.Model):
        name = models.TextField(null=True)
        price = models.DecimalField(max_digits=30, decimal_places=20)
        weight = models.FloatField()
        created = models.DateTimeField()
        key = models.UUIDField()
        data = models.JSONField()

        class Meta:
            app_label = "shop"

    return Product


def run_queries(products):
    fields = {"weight": 0.1, "created": MOMENT, "key": KEY, "data": {"a": "100%"}}
    for number, name in enumerate(["pen", "it's 100%s", None, "pen"], start=1):
        products.create(id=number, name=name, price=Decimal("0.10000000000000000001"), **fields)
    ordered = products.order_by("id").values_list()
    same_name = products.filter(name=OuterRef("name"), id__gt=1)
    querysets = [
        ordered.filter(id__in=[1, 2, 2**40], name__contains="100%"),
        ordered.filter(weight=0.1, created__range=(MOMENT, MOMENT), key=KEY, data={"a": "100%"}),
        ordered.extra(where=['"price" = %s'], params=[0.1]),
        ordered.extra(where=['("id" / 2) = %s'], params=[Decimal(1)]),
        ordered.filter(id__gt=0).order_by(RawSQL("%s", [1]).desc()),
        products.filter(id__gt=0)
        .values(
            label=Concat("name", Value("!"), output_field=models.TextField()),
            has_twin=Exists(same_name),
        )
        .annotate(count=Count("id"))
        .order_by("label", "has_twin"),
        products.annotate(half=F("id") / 2)
        .filter(id__lt=9)
        .order_by("half")
        .distinct("half")
        .values("half"),
    ]
    results = [[list(queryset.all()) for queryset in querysets] for _ in range(4)]
    results.append(products.filter(name="pen").update(name=None, weight=1e-7, price=Decimal(5)))
    results += [products.filter(id=-1).exists(), list(ordered), products.filter(id__gt=0).delete()]
    return results


@default_binding
def test_results_and_logged_sql_equal_those_of_client_side_binding(add_database, product_model):
    default, client = add_database(), add_database(server_side_binding=False)
    with connections[client].schema_editor() as editor:
        editor.create_model(product_model)
    outcomes = []
    for alias in (default, client):
        with CaptureQueriesContext(connections[alias]) as log:
            results = run_queries(product_model.objects.using(alias))
        outcomes.append((results, [query["sql"] for query in log]))
    assert outcomes[0] == outcomes[1]


@default_binding
def test_orm_uses_statement_cache_and_raw_cursor_does_not(add_database, product_model):
    alias = add_database(max_size=1)
    with connections[alias].schema_editor() as editor:
        editor.create_model(product_model)
    raw_sql = 'SELECT current_query() FROM (SELECT 1 AS "id") "t" WHERE "id" = %s'
    assert fetch_django_scalar(alias, raw_sql, [1]).endswith('"id" = 1')
    products, numbers = product_model.objects.using(alias), iter(range(10**6))

    def count_cache_hits():
        assert not products.filter(id=next(numbers), name="pen").exists()
        connections[alias].close()
        return connections[alias].pool.stats()["cache_hits"]

    wait_until(count_cache_hits)


@pytest.mark.parametrize(
    "sql",
    [
        'SELECT "a" = %s FROM "t"',
        'SELECT "a" IS DISTINCT FROM "b", ("a" = %s) FROM "t"',
        'SELECT (SELECT 1 FROM "u" WHERE "a" = %s) FROM "t"',
        'SELECT 1 FROM "t" WHERE true GROUP BY ("a" = %s)',
        'SELECT 1 FROM "t" WHERE "a" = %s::text',
        """SELECT 1 FROM "t" WHERE "a" = ' "b" = %s AND '""",
        'SELECT 1 FROM "t" WHERE "a" = %s AND true; SELECT 2',
        'INSERT INTO "t" VALUES (1) ON CONFLICT ("a") WHERE "b" = %s AND true DO NOTHING',
        'CREATE VIEW "v" AS SELECT 1 FROM "t" WHERE "a" = %s',
    ],
)
def test_parameter_is_not_bound_where_it_could_differ_from_literal(sql):
    assert split_parameters(sql, [1], None) is None
