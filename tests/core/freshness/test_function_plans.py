"""What a backend has compiled or planned for a function does not outlast a change to its tables."""

import pytest

from support.clients import WARM_UP_COUNT, QueryError
from support.wait import wait_until

ITEM_SCHEMA = """
    create schema tenant;
    create table item (price int);
    create sequence counter;
    create function add_item() returns void language plpgsql
        as $$ begin insert into item values (1); end $$;
    create function put_price(amount numeric) returns void language plpgsql
        as $$ declare copy item.price%type := amount; begin insert into item values (copy); end $$;
"""
SET_PATH = "set search_path = tenant, public"


def run_as_tenant(client, *statements):
    with client.request():
        return [client.execute(sql).rows for sql in (SET_PATH, *statements)][-1]


@pytest.mark.parametrize("table", ["tenant.item", "pg_temp.item"])
def test_function_writes_to_table_that_borrower_created(database, client, table):
    database.run_sql(ITEM_SCHEMA)
    client.run_request("create temp table scratch ()")
    for _ in range(WARM_UP_COUNT):
        run_as_tenant(client, "select add_item()")
    statements = [f"create table {table} (price int)", "select add_item()", f"table {table}"]
    assert len(run_as_tenant(client, *statements)) == 1


def test_variable_has_type_that_borrower_altered(database, client):
    database.run_sql(ITEM_SCHEMA)
    client.warm_up("select put_price(1)")
    with client.request():
        client.execute("alter table item alter price type numeric")
        client.execute("select put_price(2.75)")
    assert database.fetch_scalar("select max(price)::text from item") == "2.75"


TYPE_CHANGES = [
    ["alter table item alter price type numeric"],
    ["alter table item rename price to old", "alter table item add price numeric"],
    ["drop table item", "create table item (price numeric)"],
]


@pytest.mark.parametrize("statements", TYPE_CHANGES, ids=["type", "rename", "recreate"])
def test_variable_has_type_that_a_migration_altered_after_other_ddl(database, client, statements):
    database.run_sql(ITEM_SCHEMA.replace("item values", "item (price) values"))
    client.warm_up("select put_price(1)")
    with client.request(transaction=True):
        for sql in ["create table audit (id int)", "insert into audit values (1)", *statements]:
            client.execute(sql)
        client.execute("select put_price(2.75)")
    assert database.fetch_scalar("select max(price)::text from item") == "2.75"


@pytest.mark.parametrize("statements", TYPE_CHANGES, ids=["type", "rename", "recreate"])
def test_pinned_borrower_gets_an_error_instead_of_the_former_type(database, client, statements):
    database.run_sql(ITEM_SCHEMA.replace("item values", "item (price) values"))
    client.warm_up("select put_price(1)")
    with client.request():
        for sql in ["select pg_advisory_lock(1)", *statements, "select add_item()"]:
            client.execute(sql)
        with pytest.raises(QueryError, match="compiled a function with %type"):
            client.execute("select put_price(2.75)")
    client.run_request("select put_price(2.75)")
    assert database.fetch_scalar("select max(price)::text from item") == "2.75"


PINNED_SCHEMA = """
    create table parent (price int, note text);
    create table "Artículo" () inherits (parent);
    create table result (value numeric);
    create function convert_price(amount numeric) returns numeric language plpgsql
        as $$ declare copy "Artículo".price%type := amount; begin return copy; end $$;
    create function run_sql(sql text) returns void language plpgsql as $$ begin execute sql; end $$;
    create table purchase (amount numeric);
    create function record_price() returns trigger language plpgsql
        as $$ begin insert into result values (convert_price(2.75)); return null; end $$;
    create constraint trigger record after insert on purchase initially deferred
        for each row execute function record_price();
"""
ALTER = "alter table parent alter price type numeric"
USE = "insert into result select convert_price(2.75)"
STALE_USES = {
    "parent": [ALTER, USE],
    "dynamic_change": [f"select run_sql('{ALTER}')"],
    "dynamic_use": [ALTER, f"select run_sql('{USE}')"],
    "dynamic_change_and_use": [f"select run_sql('{ALTER}; {USE}')"],
    "script": [f"{ALTER}; {USE}"],
    "do_block": [f"do $$ begin {ALTER}; {USE}; end $$"],
    "create_table_as": [ALTER, "create table copy as select convert_price(2.75)"],
    "new_function": [
        "create function wrap() returns numeric language sql as $$ select convert_price(2.75) $$",
        ALTER,
        "insert into result select wrap()",
    ],
    "temporary_view": ["create temp view v as select convert_price(2.75)", ALTER, "table v"],
    "prepare": ["prepare p as select convert_price(2.75)", ALTER, "execute p"],
    "cursor": ["declare c cursor for select convert_price(2.75)", ALTER, "fetch c"],
    "deferred_trigger": ["insert into purchase values (1)", ALTER, "commit"],
    "set_constraints": ["insert into purchase values (1)", ALTER, "set constraints all immediate"],
    "new_view": ["create view report as select convert_price(2.75)", ALTER, "table report"],
}
HARMLESS_CHANGES = {
    "other_table": ["alter table result alter value type numeric(9, 2)"],
    "other_column": ["alter table parent drop note", 'alter table "Artículo" add size int'],
    "rolled_back": ["begin", ALTER, "rollback"],
    "script": ["alter table parent drop note; select convert_price(1)"],
    "constraint": ["alter table parent alter price drop not null; select convert_price(1)"],
    "cast": ["alter table purchase alter amount type int using cast(amount as int)"],
    "new_table": [
        "drop table if exists t; create temp table t as select convert_price(1) from parent"
    ],
    "unreadable_sql": ["select run_sql('select 1')"],
}


@pytest.fixture
def pinned_client(database, client):
    """A borrower that holds a lock on the backend where an earlier one compiled `convert_price`."""
    database.run_sql(PINNED_SCHEMA)
    client.warm_up("select convert_price(1)")
    with client.request():
        client.execute("select pg_advisory_lock(1)")
        yield client


@pytest.mark.parametrize("statements", STALE_USES.values(), ids=STALE_USES)
def test_former_type_fails_the_pinned_borrowers_transaction(database, pinned_client, statements):
    pinned_client.begin()
    for sql in statements[:-1]:
        pinned_client.run_script(sql)
    with pytest.raises(QueryError, match="compiled a function with %type"):
        pinned_client.run_script(statements[-1])
    assert pinned_client.get_sqlstate("select 1") == "25P02"
    pinned_client.rollback()
    assert pinned_client.fetch_scalar("select convert_price(2.75)::text") == "3"


@pytest.mark.parametrize("name", ["script", "do_block"])
def test_request_that_changes_and_uses_a_type_commits_nothing(database, pinned_client, name):
    with pytest.raises(QueryError, match="compiled a function with %type"):
        pinned_client.run_script(*STALE_USES[name])
    assert database.run_sql("table result") == []


def test_error_fails_a_transaction_that_starts_with_the_call(pinned_client):
    pinned_client.execute(ALTER)
    pinned_client.begin()
    assert [pinned_client.get_sqlstate(sql) for sql in (USE, "select 1")] == ["55000", "25P02"]


def test_failed_request_does_not_make_a_later_change_fail(pinned_client):
    assert pinned_client.get_sqlstate("select run_sql('select 1 / 0')") == "22012"
    assert pinned_client.get_sqlstate(ALTER) is None


@pytest.mark.parametrize(
    "statements",
    [["begin", ALTER], ['create temp table "Artículo" (price numeric)']],
    ids=["rolled_back", "temporary"],
)
def test_type_of_a_transient_definition_does_not_reach_later_borrowers(
    database, client, statements
):
    database.run_sql(PINNED_SCHEMA)
    client.warm_up()
    with client.request():
        for sql in statements:
            client.execute(sql)
        assert client.fetch_scalar("select convert_price(2.75)::text") == "2.75"
    assert client.run_request("select convert_price(2.75)::text") == "3"


@pytest.mark.parametrize(
    "script",
    [
        "drop type mood; create type mood as enum ('ok')",
        "create type new as enum ('ok'); alter type mood rename to old;"
        " alter type new rename to mood",
    ],
    ids=["recreate", "swap"],
)
def test_variable_has_enum_that_borrower_replaced(database, client, script):
    database.run_sql(
        """create type mood as enum ('sad');
        create function parse(label text) returns text language plpgsql
            as $$ declare value mood := label; begin return value; end $$"""
    )
    client.warm_up("select parse('sad')")
    with client.request(transaction=True):
        for sql in script.split("; "):
            client.execute(sql)
        assert client.fetch_scalar("select parse('ok')") == "ok"


@pytest.mark.parametrize("statements", HARMLESS_CHANGES.values(), ids=HARMLESS_CHANGES)
def test_pinned_borrower_may_make_changes_that_keep_the_type(database, pinned_client, statements):
    for sql in [*statements, USE]:
        pinned_client.run_script(sql)
    assert database.fetch_scalar("select value from result") == 3


@pytest.mark.parametrize(
    ("definition", "body"),
    [
        (
            "create type {}.amount as (value {})",
            "declare v amount := row(2.75); begin return v.value",
        ),
        ("create domain {}.amount as {}", "declare n int; v amount := 2.75; begin return v"),
    ],
    ids=["row_type", "domain"],
)
def test_variable_has_type_of_own_search_path(database, client, definition, body):
    database.run_sql(f"""
        create schema a; {definition.format("a", "int")};
        create schema b; {definition.format("b", "numeric")};
        set search_path = a;
        create function public.convert() returns text language plpgsql as $$ {body}; end $$;
    """)
    for schema, expected in [("a", "3")] * 4 + [("b", "2.75")]:
        with client.request():
            client.execute(f"set search_path = {schema}")
            assert client.fetch_scalar("select public.convert()") == expected


def test_nextval_uses_sequence_that_shadows_another(database, client):
    database.run_sql(ITEM_SCHEMA)
    for _ in range(WARM_UP_COUNT):
        run_as_tenant(client, "select nextval('counter')")
    database.run_sql("create sequence tenant.counter start 1000")
    assert run_as_tenant(client, "select nextval('counter')")[0][0] == 1000


def test_changes_by_another_client_reach_a_used_backend(database, client):
    database.run_sql("""
        create schema tenant;
        create table item as select 1 price;
        create function add_one(source item) returns text language plpgsql
            as $$ begin return source.price + 1; end $$;
        create sequence counter;
        create function get_next() returns bigint language plpgsql
            as $$ begin return nextval('counter'); end $$;
        create text search configuration words (copy = simple);
    """)
    changes = [
        ("create sequence tenant.counter start 1000", "select (get_next() >= 1000)::text", "true"),
        (
            "alter text search configuration words alter mapping for asciiword with english_stem",
            "select to_tsquery('words', 'running')::text",
            "'run'",
        ),
        ("alter table item alter price type numeric", "select add_one(item) from item", "2"),
    ]
    for migration, sql, expected in changes:

        def has_expected_value(sql=sql, expected=expected):
            try:
                return run_as_tenant(client, sql)[0][0] == expected
            except QueryError:
                return False

        for _ in range(WARM_UP_COUNT):
            run_as_tenant(client, sql)
        database.run_sql(migration)
        wait_until(has_expected_value)
