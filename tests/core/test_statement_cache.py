"""The statement cache must not change results."""

import os
from datetime import UTC, datetime
from decimal import Decimal

import pytest

import rpool
from support import php
from support.process import get_resource_usage
from support.queries import (
    borrow_and_fetch_scalar,
    count_prepared_statements,
    execute_until_cached,
    fetch_scalar,
    get_error_sqlstate,
)
from support.wait import wait_until


@pytest.fixture
def conn(pool):
    with pool.borrow(autocommit=True) as conn:
        yield conn


def test_statement_is_prepared_on_second_execution(conn):
    conn.execute("select 'admitted', %s", [1])
    assert count_prepared_statements(conn, "admitted") == 0
    conn.execute("select 'admitted', %s", [2])
    assert count_prepared_statements(conn, "admitted") == 1


def test_statement_names_are_unique_across_connections(database, open_pool):
    pool = open_pool(database, max_size=2)
    with pool.borrow() as first, pool.borrow() as second:
        names = []
        for conn in (first, second):
            execute_until_cached(conn, "select %s", [1])
            names.append(set(conn.execute("select name from pg_prepared_statements").fetchall()))
    assert names[0].isdisjoint(names[1])


@pytest.mark.parametrize(
    "literal", ["'now'", "$$ NOW $$", "'n'\n'ow'", "E'no\\x77'", "U&'no\\0077'"]
)
def test_relative_time_literal_is_evaluated_on_each_execution(conn, literal):
    sql = f"select {literal}::timestamptz = now(), %s"
    assert [fetch_scalar(conn, sql, [1]) for _ in range(5)] == [True] * 5


def test_sql_execute_uses_current_definition_of_prepared_statement(conn):
    for expression in ("1", "'one'", "array[1]"):
        conn.execute(f"prepare mine as select {expression}")
        assert [fetch_scalar(conn, "execute mine") for _ in range(3)] == [
            fetch_scalar(conn, f"select {expression}")
        ] * 3
        conn.execute("deallocate mine")


def test_parameter_types_are_part_of_cache_key(conn):
    for _ in range(3):
        types = [
            fetch_scalar(conn, "select pg_typeof(%s)::text", [x]) for x in (1, 2**40, 1.5, True)
        ]
        assert types == ["integer", "bigint", "double precision", "boolean"]


@pytest.mark.parametrize(
    ("setting", "choices", "expression"),
    [
        ("timezone", ["UTC", "Asia/Tokyo"], "extract(epoch from '2024-01-01'::timestamptz)"),
        ("datestyle", ["ISO, MDY", "ISO, DMY"], "'01/02/2024'::date"),
        ("standard_conforming_strings", ["on", "off"], "length('a\\nb')"),
        ("transform_null_equals", ["off", "on"], "null::int = null"),
        ("array_nulls", ["on", "off"], "('{NULL}'::text[])[1] is null"),
    ],
)
@pytest.mark.parametrize("template", ["set {} = '{}'", "select set_config('{}', '{}', false)"])
def test_parse_time_settings_are_part_of_cache_key(pool, setting, choices, expression, template):
    results = []
    for choice in choices * 2:
        with pool.borrow(autocommit=True) as conn:
            conn.execute(template.format(setting, choice))
            results.append(execute_until_cached(conn, f"select {expression}, %s", [1]))
    assert results[0] == results[2] != results[1] == results[3]


@pytest.mark.parametrize(
    "switch_tenant",
    [
        lambda conn, tenant: conn.execute(f"set search_path = {tenant}"),
        lambda conn, tenant: conn.execute(f"set local search_path = {tenant}"),
        lambda conn, tenant: conn.execute("select set_config('search_path', %s, true)", [tenant]),
        lambda conn, tenant: conn.execute("select public.enter(%s)", [tenant]),
    ],
    ids=["set", "set local", "set_config", "function"],
)
def test_search_path_change_resolves_tables_in_new_schema(database, pool, switch_tenant):
    database.run_sql(
        """
        create schema a; create table a.item as select '7'::text id, 'apple' "name";
        create schema b; create table b.item as select 7 id, 2.5 price, true sold;
        create function enter(text) returns text return set_config('search_path', $1, true)
        """
    )
    expected = {"a": [("7", "apple")], "b": [(7, Decimal("2.5"), True)]}
    for tenant in "aaabbbabab":
        with pool.borrow() as conn:
            switch_tenant(conn, tenant)
            assert (
                conn.execute("select * from item where id = %s", ["7"]).fetchall()
                == expected[tenant]
            )


def test_cached_statement_does_not_bypass_privileges_after_set_role(database, pool, create_role):
    privileged_role, unprivileged_role = create_role(), create_role()
    # Access to a schema is checked only when a statement is parsed.
    database.run_sql(
        f"""create schema vault; create table vault.secret as select 1 n;
        grant select on vault.secret to public; grant usage on schema vault to {privileged_role}"""
    )
    sql = "select n from vault.secret where n = %s"
    with pool.borrow(autocommit=True) as conn:
        conn.execute(f"set role {privileged_role}")
        assert execute_until_cached(conn, sql, [1]) == [(1,)]
    with pool.borrow(autocommit=True) as conn:
        conn.execute(f"set role {unprivileged_role}")
        assert get_error_sqlstate(conn, sql, [1]) == "42501"


@pytest.mark.parametrize(
    "create",
    [
        "create temp table orders (id int)",
        "create temp table orders as select 1 id",
        "select 1 id into temp orders",
        "do $$ begin create temp table orders (id int); end $$",
        "explain analyze create temp table orders as select 1 id",
    ],
)
def test_new_temp_table_shadows_permanent_table_for_cached_delete(database, conn, create):
    database.run_sql("create table orders as select 1 id")
    conn.execute("create temp table earlier ()")
    execute_until_cached(conn, "delete from orders where id = %s", [0])
    conn.execute(create)
    conn.execute("delete from orders where id = %s", [1])
    assert database.fetch_scalar("select count(*) from orders") == 1


def test_ddl_rollback_invalidates_cached_statements(database, pool):
    database.run_sql("create table event (at timestamp)")
    insert = "insert into event values (%s) returning at::text"
    with pool.borrow() as conn:
        conn.execute("alter table event alter at type text")
        for _ in range(3):
            conn.execute(insert, ["2024-01-02"])
        conn.rollback()
        assert fetch_scalar(conn, insert, ["2024-01-02"]) == "2024-01-02 00:00:00"


@pytest.mark.parametrize("first_in_transaction", [True, False])
def test_cached_select_returns_added_column_inside_transaction(
    database, pool, first_in_transaction
):
    database.run_sql("create table item as select 1 id; create table note (text text)")
    with pool.borrow() as conn:
        execute_until_cached(conn, "select * from item where id = %s", [1])
        conn.commit()
        database.run_sql("alter table item add name text default 'new'")
        if not first_in_transaction:
            conn.execute("insert into note values ('earlier work')")
        assert conn.execute("select * from item where id = %s", [1]).fetchall() == [(1, "new")]
    assert database.fetch_scalar("select count(*) from note") == (not first_in_transaction)


def test_retry_of_first_statement_keeps_isolation_level(database, pool):
    database.run_sql("create table item as select 1 id")
    sql = "select current_setting('transaction_isolation'), * from item where id = %s"
    with pool.borrow(autocommit=True) as conn:
        execute_until_cached(conn, sql, [1])
        conn.execute("begin isolation level serializable")
        database.run_sql("alter table item add extra int")
        assert conn.execute(sql, [1]).fetchall() == [("serializable", 1, None)]


def test_retry_savepoint_allocates_no_subtransaction_id(database, pool):
    database.run_sql("create table item (id int)")
    with pool.borrow() as conn:
        execute_until_cached(conn, "insert into item values (%s)", [0])
        for number in range(100):
            conn.execute("insert into item values (%s)", [number])
        assert fetch_scalar(conn, "select count(distinct xmin::text) from item") == 1


def test_execution_error_is_not_retried(database, conn):
    database.run_sql("create sequence runs")
    sql = "select 1 / (nextval('runs') * %s)"
    execute_until_cached(conn, sql, [1])
    assert get_error_sqlstate(conn, sql, [0]) == "22012"
    assert fetch_scalar(conn, "select lastval()") == 4


def test_lock_timeout_is_not_retried(database, pool, postgres):
    database.run_sql("create table locked_item (id int)")
    with pool.borrow(autocommit=True) as conn, database.connect(autocommit=False) as locker:
        conn.execute("set lock_timeout = 50")
        execute_until_cached(conn, "select * from locked_item where id = %s", [1])
        locker.execute("lock locked_item")
        assert get_error_sqlstate(conn, "select * from locked_item where id = %s", [1]) == "55P03"
    assert postgres.read_log().count("STATEMENT:  select * from locked_item") == 1


@pytest.mark.parametrize("command", ["deallocate all", "discard all", "select forget()"])
def test_queries_and_reset_work_after_deallocate_all(database, pool, command):
    database.run_sql(
        "create function forget() returns void language plpgsql as $$ begin deallocate all; end $$"
    )
    with pool.borrow(autocommit=True) as conn:
        execute_until_cached(conn, "select %s + 1", [1])
        conn.execute(command)
        with conn.transaction():
            conn.execute("set work_mem = '77MB'")
        conn.execute("reset work_mem")
        assert fetch_scalar(conn, "select %s + 1", [2]) == 3
        conn.execute("set work_mem = '77MB'")
    assert (
        borrow_and_fetch_scalar(pool, "show work_mem"),
        borrow_and_fetch_scalar(pool, "select %s + 1", [3]),
    ) == ("4MB", 4)


def test_cached_statement_survives_drop_and_recreate_of_type(database, pool):
    create = "create type mood as enum ('ok'); create table diary (mood mood)"
    insert = "insert into diary values (%s) returning mood"
    database.run_sql(create)
    with pool.borrow() as conn:
        execute_until_cached(conn, insert, ["ok"])
        conn.commit()
        database.run_sql(f"drop table diary; drop type mood; {create}")
        conn.execute("select 1")
        assert fetch_scalar(conn, insert, ["ok"]) == "ok"


@pytest.mark.parametrize(
    ("old_type", "initial_value", "new_type", "text", "expected"),
    [
        ("date", "2024-01-02", "timestamp", "2024-01-02 10:30", datetime(2024, 1, 2, 10, 30)),
        (
            "timestamp",
            "2024-01-02",
            "timestamptz",
            "2024-01-02 10:00+02",
            datetime(2024, 1, 2, 8, tzinfo=UTC),
        ),
        ("int", "1", "bigint", "5000000000", 5000000000),
        ("int", "1", "numeric", "1.25", Decimal("1.25")),
        ("int", "1", "text", "007", "007"),
        ("real", "1.5", "float8", "0.123456789012", 0.123456789012),
        ("float8", "1.5", "numeric", "0.12345678901234567890", Decimal("0.1234567890123456789")),
        ("varchar(3)", "abc", "text", "abcdef  ", "abcdef  "),
        ("char(3)", "abc", "text", "abcdef  ", "abcdef  "),
        ("numeric", "1", "text", "007.50", "007.50"),
        ("uuid", "0" * 32, "text", "A" * 32, "A" * 32),
        ("int[]", "{1}", "text[]", "{007}", ["007"]),
    ],
)
def test_cached_insert_does_not_truncate_value_after_column_is_widened(
    database, conn, old_type, initial_value, new_type, text, expected
):
    database.run_sql(f"create table item (x {old_type})")
    execute_until_cached(conn, "insert into item values (%s)", [initial_value])
    database.run_sql(f"truncate item; alter table item alter x type {new_type}")
    conn.execute("insert into item values (%s)", [text])
    assert database.fetch_scalar("select x from item") == expected


def test_pdo_insert_does_not_truncate_value_after_column_is_widened(database):
    database.run_sql("create table item (x date)")
    script = """
        $insert = (new PDO($argv[1]))->prepare('insert into item values (?)');
        array_map(fn () => $insert->execute(['2024-01-02']), range(1, 3));
        (new PDO($argv[2]))->exec('truncate item; alter table item alter x type timestamp');
        $insert->execute(['2024-01-02 10:30']);
    """
    php.run(script, database.pdo_dsn(), database.pdo_dsn("pgsql"))
    assert database.fetch_scalar("select x::text from item") == "2024-01-02 10:30:00"


@pytest.mark.parametrize(
    ("migration", "sql"),
    [
        (
            "alter table person alter name type citext",
            "select count(*) from person where name = %s",
        ),
        (
            "alter type mood rename value 'ok' to 'old';alter type mood rename value 'sad' to 'ok'",
            "select count(*) from person where mood = 'ok' and %s <> ''",
        ),
    ],
    ids=["citext", "enum"],
)
def test_concurrent_ddl_without_replan_error_is_detected(database, pool, migration, sql):
    database.run_sql(
        """create extension citext; create type mood as enum ('ok', 'sad');
        create table person as select 'Ann'::varchar "name", 'sad'::mood mood"""
    )
    with pool.borrow() as conn:
        assert execute_until_cached(conn, sql, ["ANN"]) == [(0,)]
    database.run_sql(migration)
    wait_until(lambda: borrow_and_fetch_scalar(pool, sql, ["ANN"]) == 1, timeout=30)


def test_large_parameter_is_not_mistaken_for_a_slow_plan(pool):
    text = "x" * 20_000_000
    with pool.borrow(autocommit=True) as conn:
        conn.execute("select 'this measures the round trip'")
        for _ in range(8):
            assert conn.execute("select octet_length(%s::text)", [text]).fetchone() == (len(text),)
    assert wait_until(lambda: pool.stats()["cache_hits"]) == 6


def test_slow_generic_plan_is_replaced(database, conn):
    database.run_sql(
        """
        create table job as select n, case when n = 200000 then 'rare' else 'common' end kind
            from generate_series(1, 200000) n;
        create index on job (kind); create index on job (n); analyze job
        """
    )
    # The generic plan scans the index on n: one row for a common kind, all rows for a rare one.
    sql = "select n from job where kind = %s order by n limit 1"

    def count_generic_plan_runs():
        plans = conn.execute("select statement, generic_plans from pg_prepared_statements")
        return sum(count for statement, count in plans if "from job" in statement)

    before = wait_until(
        lambda: fetch_scalar(conn, sql, ["common"]) == 1 and count_generic_plan_runs()
    )
    for _ in range(300):
        assert fetch_scalar(conn, sql, ["rare"]) == 200000
    assert count_generic_plan_runs() - before <= 15


@pytest.mark.parametrize(
    ("size", "statement_count"),
    [(256, 4500), *(pytest.param(size, 1_000_000, marks=pytest.mark.long) for size in (256, 0))],
)
def test_distinct_statements_use_bounded_client_and_server_memory(
    database, open_pool, size, statement_count
):
    padding = "x" * 2000

    def execute_and_measure_memory(numbers):
        for number in numbers:
            sql = f"select {number} + %s /* {padding} */"
            assert fetch_scalar(conn, sql, [1]) == fetch_scalar(conn, sql, [1]) == number + 1
        server = fetch_scalar(
            conn, "select sum(total_bytes) / 1024 from pg_backend_memory_contexts"
        )
        return get_resource_usage(os.getpid())[0], server

    with open_pool(database, statement_cache_size=size).borrow(autocommit=True) as conn:
        # Enough statements to fill every bounded cache.
        before = execute_and_measure_memory(range(2200))
        after = execute_and_measure_memory(range(2200, statement_count))
        assert count_prepared_statements(conn, padding) <= size
    assert after[0] - before[0] < 4000
    assert after[1] - before[1] < 1000


def test_cache_size_zero_prepares_nothing(database, open_pool):
    with open_pool(database, statement_cache_size=0).borrow() as conn:
        assert [fetch_scalar(conn, "select %s /* never */", [n]) for n in range(5)] == [
            0,
            1,
            2,
            3,
            4,
        ]
        assert count_prepared_statements(conn, "never") == 0


def test_cache_is_bounded_by_total_sql_bytes(conn):
    for number in range(60):
        execute_until_cached(conn, f"select {number}, %s /* {'x' * 50_000} */", [1])
    assert (
        fetch_scalar(conn, "select sum(length(statement)) from pg_prepared_statements") < 1_200_000
    )


def test_cached_statement_reads_table_that_shadows_another(database, conn):
    database.run_sql("create table item as select 'public' origin; create schema rpool")
    sql = "select origin from item where %s"
    assert execute_until_cached(conn, sql, [True]) == [("public",)]
    database.run_sql("create table rpool.item as select 'own' origin")
    assert fetch_scalar(conn, sql, [True]) == "own"


def test_too_many_parameters_error_names_the_limit(conn):
    def select_with_parameters(count):
        return fetch_scalar(
            conn, f"select cardinality(array[{','.join(['%s'] * count)}])", [1] * count
        )

    assert select_with_parameters(65535) == 65535
    with pytest.raises(rpool.Error, match=r"65,?535"):
        select_with_parameters(65536)
    assert select_with_parameters(1) == 1


@pytest.mark.parametrize("autocommit", [True, False])
def test_pipeline_validates_its_cached_statements_before_any_runs(database, pool, autocommit):
    def run_pipeline(conn):
        with conn.pipeline():
            count = conn.execute("select nextval('runs')")
            values = [
                conn.execute("insert into price values (%s) returning value::text", ["2.75"])
                for _ in range(2)
            ]
        return count.fetchone()[0], [cursor.fetchone()[0] for cursor in values]

    database.run_sql("create sequence runs")
    database.run_sql("create table price (value real)")
    for run_count in range(1, 8):
        with pool.borrow(autocommit=autocommit) as conn:
            assert run_pipeline(conn) == (run_count, ["2.75"] * 2)
    assert pool.stats()["cache_hits"] >= 9
    database.run_sql("alter table price alter value type int")
    with pool.borrow(autocommit=autocommit) as conn:
        conn.execute("select 1")
        # A stale parameter type would round the value instead.
        with pytest.raises(rpool.errors.InvalidTextRepresentation):
            run_pipeline(conn)
        conn.rollback()
    assert database.fetch_scalar("select last_value from runs") == 8
    assert pool.stats()["cache_retries"] == 1
