"""Table changes apply at once also when validators are only described, and not executed."""

import pytest

from .test_catalog_changes import TABLE_CHANGES

SELECT = "select name from item where id = %s"
HAS_SENTINEL = "select count(*) from pg_prepared_statements where statement like %s"


def warm_up_sentinel(client, *statement):
    for _ in range(4):
        result = client.warm_up(*statement)
    assert client.run_request(HAS_SENTINEL, "%void = NULL%") == 1
    return result


@pytest.fixture
def item(database):
    database.run_sql("create table item as select 1 as id, 'public' as name")


@pytest.mark.parametrize("in_transaction", [False, True])
@pytest.mark.parametrize("name", TABLE_CHANGES)
def test_table_change_applies_at_once(database, open_client, name, in_transaction):
    change = TABLE_CHANGES[name]
    database.run_sql(change.schema.format(dbname=database.dbname))
    client = open_client(options="-c timezone=UTC")
    assert warm_up_sentinel(client, *change.statement) == change.before
    with client.request(in_transaction):
        client.execute("select 1")
        database.run_sql(change.ddl)
        assert client.fetch_scalar(*change.statement) == change.after


@pytest.mark.parametrize("runs_in_between", [0, 1, 50])
def test_table_in_a_new_user_schema_shadows_at_once(database, item, client, runs_in_between):
    assert warm_up_sentinel(client, SELECT, "1") == "public"
    database.run_sql(f"create schema {database.user}")
    for _ in range(runs_in_between):
        assert client.run_request(SELECT, "1") == "public"
    database.run_sql(f"create table {database.user}.item as select 1 as id, 'user' as name")
    assert client.run_request(SELECT, "1") == "user"


def test_second_temporary_table_shadows_at_once(item, client):
    warm_up_sentinel(client, SELECT, "1")
    with client.request():
        client.execute("create temp table first ()")
        assert client.fetch_scalar(SELECT, "1") == "public"
        client.execute("create temp table item as select 1 as id, 'temp' as name")
        assert client.fetch_scalar(SELECT, "1") == "temp"


def test_swapped_table_is_read_at_once(database, item, client):
    database.run_sql("create table replacement as select 1 as id, 'swapped' as name")
    warm_up_sentinel(client, SELECT, "1")
    database.run_sql("alter table item rename to old; alter table replacement rename to item")
    assert client.run_request(SELECT, "1") == "swapped"


def test_maintenance_causes_no_retry(database, item, client):
    warm_up_sentinel(client, SELECT, "1")
    for sql in ("analyze item", "vacuum item", "create index on item (id)"):
        database.run_sql(sql)
        assert client.run_request(SELECT, "1") == "public"
    assert client.get_stats()["cache_retries"] == 0


def test_setting_that_keeps_the_sentinel_valid_disables_it(database, item, open_client):
    client = open_client(options="-c transform_null_equals=on")
    warm_up_sentinel(client, SELECT, "1")
    database.run_sql(f"create schema {database.user}")
    assert client.run_request(SELECT, "1") == "public"
    database.run_sql(f"create table {database.user}.item as select 1 as id, 'user' as name")
    assert client.run_request(SELECT, "1") == "user"
