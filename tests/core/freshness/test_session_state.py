"""A borrower's results do not depend on what earlier borrowers did to the session."""

import re

import psycopg
import pytest

from support.clients import WARM_UP_COUNT
from support.queries import IS_SEEDED, fetch_scalar
from support.wait import wait_until

# `tenant` is wrongly IMMUTABLE, so the planner folds its value into each plan.
TENANT_SCHEMA = """
    create function tenant() returns text language sql immutable
        as $$ select current_setting('app.tenant') $$;
    create table document (owner text);
    insert into document values ('a'), ('b');
    alter table document enable row level security;
    create policy by_tenant on document using (owner = tenant());
    create view document_view with (security_invoker) as select * from document;
    grant select on document, document_view to public;
    create function set_tenant(text) returns text language sql
        as $$ select set_config('app.tenant', $1, false) $$;
    create function read_owner() returns text language plpgsql
        as $$ begin return (select string_agg(owner, ',') from document); end $$;
    create function read_owner_sql() returns text language sql
        begin atomic select string_agg(owner, ',') from document; end;
"""
SELECT_OWNER = "select string_agg(owner, ',') from document"
SET_CONFIG = "select set_config(%s, %s, false)"


def set_with_function(client, tenant):
    client.execute("select set_tenant(%s)", tenant)


def set_locally(client, tenant):
    client.execute(f"set local app.tenant = '{tenant}'")


def set_in_batch(client, tenant):
    client.execute_many(SET_CONFIG, [("app.tenant", tenant), ("app.locale", "en")])


@pytest.mark.parametrize(
    ("set_tenant", "query"),
    [
        pytest.param(set_with_function, SELECT_OWNER, id="function-table"),
        pytest.param(set_with_function, f"{SELECT_OWNER}_view", id="function-view"),
        pytest.param(set_locally, "select read_owner()", id="set_local-plpgsql"),
        pytest.param(set_locally, "select read_owner_sql()", id="set_local-sql"),
        pytest.param(set_in_batch, SELECT_OWNER, id="executemany-table"),
    ],
)
def test_policy_with_immutable_function_returns_own_tenant(
    database, create_role, open_client, set_tenant, query
):
    database.run_sql(TENANT_SCHEMA)
    client = open_client(user=create_role())
    for tenant in "aaab" + "a" * WARM_UP_COUNT + "bab":
        with client.request(transaction=set_tenant is set_locally):
            set_tenant(client, tenant)
            assert client.fetch_scalar(query) == tenant


@pytest.mark.parametrize("setting", ["search_path", "role"])
def test_parameter_type_follows_name_resolution_set_by_function(
    database, create_role, client, setting
):
    # The default search path starts with the schema that has the role's name.
    exact, folding = create_role(), create_role()
    database.run_sql(f"""
        create extension citext;
        create schema authorization {exact} create table person (mail text);
        create schema authorization {folding} create table person (mail citext);
        insert into {exact}.person values ('ann@example.com');
        insert into {folding}.person values ('ann@example.com');
        create function switch_to(text) returns text language plpgsql
            as $$ begin return set_config('{setting}', $1, false); end $$;
    """)
    suffix = ", public" if setting == "search_path" else ""
    for name in [exact] * WARM_UP_COUNT + [folding, exact, folding]:
        with client.request():
            client.execute("select switch_to(%s)", name + suffix)
            count = client.fetch_scalar(
                "select count(*) from person where mail = %s", "ANN@example.com"
            )
            assert count == (1 if name == folding else 0)


def test_timestamp_literal_in_function_uses_borrowers_time_zone(database, client):
    database.run_sql("""
        create function get_new_year() returns bigint language plpgsql
            as $$ begin return extract(epoch from timestamptz '2027-01-01 00:00'); end $$
    """)
    for zone, offset_hours in [(None, 0), ("Asia/Tokyo", 9), ("America/Lima", -5)] * 3:
        with client.request():
            if zone:
                client.execute(f"set time zone '{zone}'")
            assert client.fetch_scalar("select get_new_year()") == 1798761600 - offset_hours * 3600


def test_now_literal_in_function_is_borrowers_time(database, client):
    database.run_sql("""
        create function get_time() returns timestamptz language plpgsql
            as $$ begin return timestamptz 'now'; end $$
    """)
    for _ in range(4):
        assert client.run_request("select get_time() = now()") is True


AUDIT_SCHEMA = """
    create table event (id int);
    create table audit (
        id int, author text default coalesce(current_setting('app.user', true), 'system'));
    create table triggered_audit (id int, author text);
    create function set_author() returns trigger language plpgsql as $$ begin
        new.author := coalesce(current_setting('app.user', true), 'system'); return new; end $$;
    create trigger set_author before insert on triggered_audit
        for each row execute function set_author();
    create function log_in(text) returns text language sql
        as $$ select set_config('app.user', $1, true) $$;
"""
AUDIT_INSERTS = [
    "insert into audit values (1, coalesce(current_setting('app.user', true), 'system'))",
    "insert into audit (id) values (1)",
    "insert into triggered_audit (id) values (1)",
]


@pytest.mark.parametrize(
    "statement",
    [
        pytest.param(["set \"app.user\" = 'ann'"], id="set"),
        pytest.param([SET_CONFIG, "app.user", "ann"], id="set_config"),
        pytest.param(["select log_in(%s)", "ann"], id="function"),
        pytest.param(["select set_config('app.' || %s, 'ann', false)", "user"], id="computed_name"),
    ],
)
def test_custom_setting_of_earlier_borrower_is_undefined(database, client, statement):
    database.run_sql(AUDIT_SCHEMA)
    for insert in AUDIT_INSERTS:
        client.run_request(*statement)
        assert client.run_request(f"{insert} returning author") == "system"
    client.run_request(*statement)
    with client.request():
        assert client.get_sqlstate('show "app.user"') == "42704"


@pytest.mark.parametrize(
    "statements",
    [
        pytest.param(["insert into event values (1)"], id="write"),
        pytest.param(["select count(*) from event", "savepoint s"], id="read"),
        pytest.param(
            ["set transaction isolation level repeatable read", "select 1"], id="snapshot"
        ),
    ],
)
def test_custom_setting_is_undefined_later_in_transaction(database, client, statements):
    database.run_sql(AUDIT_SCHEMA)
    client.warm_up(SET_CONFIG, "app.user", "ann")
    with client.request(transaction=True):
        client.execute("set local work_mem = '77MB'")
        for sql in statements:
            client.execute(sql)
        assert client.fetch_scalar(f"{AUDIT_INSERTS[0]} returning author") == "system"
        assert client.fetch_scalar("show work_mem") == "77MB"
    expected_count = sum(sql.startswith("insert") for sql in statements)
    assert database.fetch_scalar("select count(*) from event") == expected_count


@pytest.mark.parametrize("server", ["pg18"], indirect=True)
@pytest.mark.parametrize("sets_role", [False, True], ids=["settings", "role"])
def test_login_trigger_settings_hold_for_every_borrower(database, create_role, client, sets_role):
    role = create_role() if sets_role else database.user
    database.run_sql(f"""
        create schema tenant;
        create table tenant.item (id int);
        grant all on schema tenant to public;
        grant all on tenant.item to public;
        create function on_login() returns event_trigger language plpgsql as $$ begin
            set default_transaction_read_only = on;
            set search_path = tenant;
            perform set_config('app.tenant', 'a', false);
            {f"set role {role};" if sets_role else ""}
        end $$;
        create event trigger on_login on login execute function on_login();
    """)
    state = "select current_setting('search_path'), current_setting('app.tenant'), current_user"
    for index in range(6):
        with client.request():
            assert client.get_sqlstate("insert into tenant.item values (1)") == "25006"
            assert client.execute(state).rows == [("tenant", "a", role)]
            if index % 2:
                client.run_script(
                    "set default_transaction_read_only = off; set app.tenant = 'b';"
                    " reset search_path; reset role"
                )


# name: (a statement with an effect that no reset undoes, a query that detects the effect)
UNRESETTABLE_EFFECTS = {
    "setseed": ("select setseed(0.5)", IS_SEEDED),
    "set_seed": ("set seed = 0.5", IS_SEEDED),
    "dblink": (
        "select dblink_connect('remote', '{dsn}'), dblink_exec('remote', 'begin')",
        "select dblink_get_connections() is not null",
    ),
    "load": (
        "load 'auto_explain'",
        "select exists (select from pg_settings where name = 'auto_explain.log_analyze')",
    ),
    "replication_origin": (
        "select pg_replication_origin_session_setup('origin')",
        "select pg_replication_origin_session_is_setup()",
    ),
    "temporary_slot": (
        "select pg_create_physical_replication_slot('slot_' || pg_backend_pid(), false, true)",
        "select exists (select from pg_replication_slots where active_pid = pg_backend_pid())",
    ),
    "backup": ("select pg_backup_start('label', true)", "select stop_backup()"),
    "prepare": (
        "prepare leftover as select 1",
        "select exists (select from pg_prepared_statements where name = 'leftover')",
    ),
}
EFFECT_SCHEMA = """
    create extension dblink;
    select pg_replication_origin_create('origin') where pg_replication_origin_oid('origin') is null;
    create function stop_backup() returns bool language plpgsql as $$ begin
        perform pg_backup_stop(false); return true;
    exception when object_not_in_prerequisite_state then return false; end $$;
"""


@pytest.mark.parametrize("name", UNRESETTABLE_EFFECTS)
def test_unresettable_effect_does_not_reach_next_borrower(database, client, name):
    effect, has_effect = UNRESETTABLE_EFFECTS[name]
    effect = effect.format(dsn=database.plain_dsn(sslmode="disable"))
    database.run_sql(f"""{EFFECT_SCHEMA}
        create function apply_effect() returns void language plpgsql
            as $$ begin {re.sub("^select", "perform", effect)}; end $$
    """)
    # The first borrow precedes the catalog analysis, and the others follow it.
    for sql in ["select apply_effect()", effect, "select apply_effect()"]:
        client.run_request(sql)
        assert client.run_request(has_effect) is False, sql
        if name == "replication_origin":
            # Only one backend can hold the origin, and the previous one exits asynchronously.
            wait_until(lambda: is_origin_free(database))
    with client.request():
        client.execute(effect)
        assert client.fetch_scalar(has_effect) is True


def is_origin_free(database):
    try:
        database.run_sql("""
            select pg_replication_origin_session_setup('origin');
            select pg_replication_origin_session_reset()
        """)
    except psycopg.errors.ObjectInUse:
        return False
    return True


@pytest.fixture
def cached_select(database, client):
    database.run_sql("create table item (id int); insert into item values (1), (2)")
    sql = "select id from item where id = %s"
    client.warm_up(sql, "1")
    return sql


def list_unlocked_ids(database):
    with database.connect() as other:
        unlocked = "select id from item order by id for update skip locked"
        return fetch_scalar(other, f"select array({unlocked})")


def test_bind_error_releases_row_locks_and_leaves_no_savepoint(database, client, cached_select):
    with client.request():
        client.begin()
        client.execute("select id from item for update")
        assert list_unlocked_ids(database) == []
        assert client.get_sqlstate(cached_select, "not a number") == "22P02"
        assert list_unlocked_ids(database) == [1, 2]
        assert client.get_sqlstate("rollback to rpool") == "3B001"
        assert client.get_sqlstate("select 1") == "25P02"


def test_bind_error_releases_only_locks_taken_after_savepoint(database, client, cached_select):
    with client.request(transaction=True):
        client.execute("select id from item where id = 1 for update")
        client.execute("savepoint rpool")
        client.execute("select id from item where id = 2 for update")
        assert client.get_sqlstate(cached_select, "not a number") == "22P02"
        assert list_unlocked_ids(database) == [2]
        client.execute("rollback to rpool")
        assert client.fetch_scalar(cached_select, "2") == 2
        assert list_unlocked_ids(database) == [2]


@pytest.mark.parametrize(
    "earlier_work",
    [
        [],
        ["select pg_advisory_lock(1)"],
        ["begin", "update counter set value = 1"],
        ["listen jobs"],
    ],
    ids=["none", "lock", "write", "listen"],
)
def test_temporary_schema_is_not_inherited(database, client, earlier_work):
    database.run_sql("create table counter as select 0 as value")
    client.run_request("create temp table scratch as select 1")
    with client.request():
        for sql in [*earlier_work, "set temp_buffers = '9MB'"]:
            client.execute(sql)
        assert client.fetch_scalar("select pg_my_temp_schema()::int") == 0
        assert client.fetch_scalar("select current_schemas(true)::text") == "{pg_catalog,public}"
