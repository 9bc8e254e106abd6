"""Each command that rpool does not wait for is made to fail, in each way that it can."""

import itertools
import select
import time
from zoneinfo import ZoneInfo

import pytest

import rpool
from support.clients import CATALOG_CHANGE_DELAY, QueryError
from support.concurrency import run_in_thread
from support.message_proxy import Message, MessageProxy
from support.proxy import TO_CLIENT
from support.wait import wait_until

# Each fails where the command would have run. The server skips the rest, up to the next Sync.
FAULTS = {
    "error": "select 1 / 0",
    "cancel": "select pg_cancel_backend(pg_backend_pid()), pg_sleep(60)",
    "kill": "select pg_terminate_backend(pg_backend_pid()), pg_sleep(60)",
}
# A sequence counts executions, including those that are rolled back.
SCHEMA = "create table item (id int); create sequence runs"
WRITE = "insert into item select nextval('runs') returning current_setting('TimeZone')"
TIME_ZONE = "select current_setting('TimeZone')"
SET_TIME_ZONE = "set time zone 'Asia/Tokyo'"


class InjectingProxy(MessageProxy):
    """Runs a failing statement just before one message."""

    def __init__(self, database, fault):
        self.fault_sql = FAULTS[fault]
        self.is_target = None
        super().__init__(database)

    def fail_at_sql(self, fragment):
        self.is_target = lambda message: fragment in message.get_sql()

    def fail_at_reset(self, bind_index=0):
        """The reset is the first thing that a warm connection binds after a release."""
        indexes = itertools.count()
        self.is_target = lambda message: message.kind == "B" and next(indexes) == bind_index

    def transform_messages(self, messages):
        for message in messages:
            if self.is_target and self.is_target(message):
                self.is_target = None
                yield Message("P", b"\0" + self.fault_sql.encode() + b"\0\0\0")
                yield Message("B", b"\0" * 8)
                yield Message("E", b"\0" * 5)
            yield message


@pytest.fixture(autouse=True)
def schema(database):
    database.run_sql(SCHEMA)


@pytest.fixture(params=FAULTS)
def injector(request, database):
    with InjectingProxy(database, request.param) as proxy:
        yield proxy
        assert proxy.is_target is None, "the command was never sent"


def count_runs(database):
    return database.fetch_scalar("select last_value * is_called::int from runs")


def retry_until_moved(client, scenario):
    """The periodic catalog check makes a borrow wait, and so finds the failure before the guard."""
    for attempt_count in itertools.count(1):
        scenario()
        if client.get_stats()["moves"]:
            return attempt_count
        assert attempt_count < 10


def test_failed_reset_never_precedes_the_next_statement(database, injector, open_client):
    def scenario():
        client.warm_up()
        with client.request():
            client.execute(SET_TIME_ZONE)
            client.execute("select 1")
            injector.fail_at_reset()
        assert client.run_request(WRITE) == default_time_zone

    # The reset is sent at the release. Its response must not arrive before the next statement.
    injector.fault_sql = f"select pg_sleep(0.3) union all select null from ({injector.fault_sql}) f"
    injector.fault_sql = injector.fault_sql.replace("1 / 0", "1 / (random() * 0)::int")
    client, default_time_zone = open_client(injector), database.fetch_scalar(TIME_ZONE)
    assert retry_until_moved(client, scenario) == count_runs(database)


@pytest.mark.parametrize("bind_index", [0, 3, 7], ids=["begin", "reset_all", "commit"])
@pytest.mark.parametrize("has_setting", [False, True])
def test_failed_reset_skips_the_statement_that_shares_its_sync(
    database, injector, open_client, bind_index, has_setting
):
    def scenario():
        for _ in range(4):
            with client.request():
                client.execute("set lock_timeout = 5000")
                client.execute("select 1")
        with client.request():
            client.execute("set work_mem = '77MB'")
            client.execute("select 1")
            injector.fail_at_reset(bind_index)
        with client.request():
            if has_setting:
                client.execute("set lock_timeout = 5000")
            assert client.fetch_scalar(write) == ("4MB 5s" if has_setting else "4MB 0")

    settings = "current_setting('work_mem') || ' ' || current_setting('lock_timeout')"
    write = f"insert into item select nextval('runs') returning {settings}"
    client = open_client(injector)
    assert retry_until_moved(client, scenario) == count_runs(database)


@pytest.fixture
def recorder(database):
    with MessageProxy(database) as proxy:
        yield proxy


def count_syncs(proxy, client, *statements):
    """Run a request, and return the number of Sync messages that it sent."""
    messages = proxy.connections[-1]
    start = len(messages)
    with client.request():
        for sql in statements:
            client.execute(sql)
    return sum(message.kind == "S" for message in messages[start:])


@pytest.mark.parametrize(
    "statements",
    [
        [SET_TIME_ZONE, "set lock_timeout = 5000", "table item"],
        ["vacuum item"],
        ["create index concurrently on item (id)"],
    ],
    ids=["settings", "vacuum", "concurrently"],
)
def test_statements_share_the_resets_sync(recorder, open_client, statements):
    def shares_sync():
        count_syncs(recorder, client, *statements[:-1], "table item")
        return count_syncs(recorder, client, *statements) == 1

    client = open_client(recorder)
    client.warm_up()
    wait_until(shares_sync)


def test_reset_that_changes_a_reported_setting_keeps_its_sync(pool):
    """The server reports no setting whose value at the Sync equals that of its last report."""
    for _ in range(6):
        with pool.borrow(autocommit=True) as conn:
            conn.execute(SET_TIME_ZONE)
            conn.execute("table item")
        with pool.borrow(autocommit=True) as conn:
            # It reads a table, so the reset has no deadline that would keep its Sync anyway.
            conn.execute("select count(*), set_config('TimeZone', 'Asia/Tokyo', false) from item")
            assert conn.info.parameter_status("TimeZone") == "Asia/Tokyo"
        with pool.borrow(autocommit=True) as conn:
            conn.execute("table item")
        with pool.borrow(autocommit=True) as conn:
            conn.execute(SET_TIME_ZONE)
            moment = conn.execute("select now(), count(*) from item").fetchone()[0]
            assert moment.tzinfo == ZoneInfo("Asia/Tokyo")
        with pool.borrow(autocommit=True) as conn:
            moment = conn.execute("select now(), count(*) from item").fetchone()[0]
            assert moment.tzinfo.utcoffset(moment).seconds == 0


def test_failed_setting_is_repeated_on_another_connection(database, injector, open_client):
    client = open_client(injector)
    for _ in range(3):
        with client.request():
            client.execute(SET_TIME_ZONE)
            client.execute("select 1")
    with client.request():
        injector.fail_at_sql(SET_TIME_ZONE)
        client.execute(SET_TIME_ZONE)
        assert injector.is_target, "the SET was awaited"
        assert client.fetch_scalar(WRITE) == "Asia/Tokyo"
    assert count_runs(database) == 1


def test_failed_commit_of_a_read_loses_no_setting(database, injector, open_client):
    client = open_client(injector)
    client.warm_up()
    with client.request():
        client.execute(SET_TIME_ZONE)
        client.begin()
        client.execute("select count(*) from item")
        injector.fail_at_sql("COMMIT")
        client.commit()
        assert client.fetch_scalar(WRITE) == "Asia/Tokyo"
    assert (count_runs(database), database.fetch_scalar("select count(*) from item")) == (1, 1)


@pytest.mark.parametrize("command", ["SAVEPOINT", "RELEASE"])
def test_failed_savepoint_command_fails_the_whole_transaction(
    database, injector, open_client, command
):
    client = open_client(injector)
    with client.request():
        client.begin()
        client.execute("SAVEPOINT s1")
        client.execute("insert into item values (0)")
        injector.fail_at_sql(command)
        client.execute("RELEASE s1")
        client.execute("SAVEPOINT s1")
        assert injector.is_target, "the command was awaited"
        assert client.get_sqlstate(WRITE) is not None
        # The first savepoint would undo the released insert, and let the rest commit.
        for finish in (lambda: client.execute("ROLLBACK TO s1"), client.commit):
            with pytest.raises(QueryError):
                finish()
    assert (count_runs(database), database.fetch_scalar("select count(*) from item")) == (0, 0)


@pytest.mark.parametrize("sql", [TIME_ZONE, WRITE])
def test_failed_catalog_check_is_repeated_on_another_connection(
    database, injector, open_client, sql
):
    client = open_client(injector)
    client.warm_up()
    time.sleep(CATALOG_CHANGE_DELAY)
    injector.fail_at_sql("fingerprint (")
    assert client.run_request(sql) == database.fetch_scalar(TIME_ZONE)
    assert count_runs(database) == (sql == WRITE)


def test_changed_function_is_noticed_by_the_first_statement(database, client):
    define = "create or replace function probe() returns text language sql as $$ select {} $$"
    database.run_sql(define.format("'old'"))
    client.warm_up("select probe()")
    database.run_sql(define.format("set_config('app.leak', 'new', false)"))
    time.sleep(CATALOG_CHANGE_DELAY)
    assert client.run_request("select probe()") == "new"
    assert client.run_request("select current_setting('app.leak', true)") is None


@pytest.mark.parametrize(
    ("sql", "is_transaction"),
    [(TIME_ZONE, False), (WRITE, False), ("update item set id = id + 1 returning id", True)],
)
def test_silent_network_after_idling_is_replaced(database, proxy, open_client, sql, is_transaction):
    database.run_sql("insert into item values (0)")
    client = open_client(proxy)
    client.warm_up()
    time.sleep(CATALOG_CHANGE_DELAY)
    proxy.black_hole()
    assert client.run_request(sql, transaction=is_transaction) is not None
    assert count_runs(database) == (sql == WRITE)
    assert database.fetch_scalar("select min(id) from item") == is_transaction
    assert client.get_stats()["retired_unresponsive"] == 1


def test_write_behind_an_unanswered_reset_is_not_repeated(database, proxy, open_client):
    def lose_responses(link):
        link.stall(TO_CLIENT)

    client = open_client(proxy)
    client.warm_up()
    proxy.add_trigger(b"nextval", lose_responses)
    proxy.add_trigger(b"INSERT 0 1", lambda link: link.disconnect(), TO_CLIENT)
    with pytest.raises(QueryError, match="server closed the connection"):
        client.run_request(WRITE)
    wait_until(lambda: database.fetch_scalar("select count(*) from item"))
    assert count_runs(database) == 1


def test_setting_that_can_fail_is_awaited(database, client, create_role):
    role = create_role()
    for _ in range(3):
        with client.request():
            client.execute(f"set role {role}")
    database.run_sql(f"drop role {role}")
    with client.request():
        assert client.get_sqlstate(f"set role {role}") == "22023"


def test_reported_settings_are_right_before_the_server_responds(database, pool):
    for _ in range(4):
        with pool.borrow(autocommit=True) as conn:
            assert conn.info.parameter_status("TimeZone") == database.fetch_scalar(TIME_ZONE)
            assert conn.execute(SET_TIME_ZONE).statusmessage == "SET"
            assert conn.info.parameter_status("TimeZone") == "Asia/Tokyo"
            assert conn.execute("select now()").fetchone()[0].utcoffset().seconds == 9 * 3600


WRITING_VIEW = """
    create table unique_item (id int unique deferrable initially deferred);
    create function write_twice() returns int language sql
        as $$ insert into unique_item values (1), (1); select nextval('runs')::int $$;
    create or replace view report as select write_twice() as id
"""


def test_commit_is_awaited_after_a_write_that_the_catalog_does_not_show_yet(database, client):
    database.run_sql("create view report as select 1 as id")
    client.warm_up("table report")
    database.run_sql(WRITING_VIEW)
    with pytest.raises(QueryError, match="23505"):
        client.run_request("table report", transaction=True)


def test_idle_transaction_shows_the_borrowers_statement(database, client):
    client.warm_up()
    with client.request(transaction=True):
        client.execute("select count(*) from item")
        activity = "select query from pg_stat_activity where state = 'idle in transaction'"
        assert database.run_sql(activity) == [("select count(*) from item",)]


def test_read_of_a_view_is_not_repeated_without_a_catalog_check(database, proxy, open_client):
    database.run_sql("create view report as select 1 as id")
    client = open_client(proxy)
    client.warm_up("table report")
    database.run_sql(WRITING_VIEW.replace("(1), (1)", "(1)"))
    # The unsent reset names its guard.
    proxy.add_trigger(b"Srpool_", lambda link: link.stall(TO_CLIENT))
    request = run_in_thread(client.run_request, "table report")
    wait_until(lambda: count_runs(database))
    proxy.disconnect()
    # It fails, unless a periodic catalog check made the borrow wait for the reset.
    request.exception(60)
    assert database.fetch_scalar("select count(*) from unique_item") == count_runs(database) == 1


def test_exposed_descriptor_follows_a_move(database, pool):
    with pool.borrow(autocommit=True) as conn:
        conn.execute("set app.tenant = 1")
    with pool.borrow(autocommit=True) as conn:
        descriptor = conn.fileno()
        conn.execute("listen channel")
        database.run_sql("notify channel")
        assert select.select([descriptor], [], [], 30)[0] == [conn.fileno()]
    assert pool.stats()["moves"] == 1


def test_statement_of_a_failed_transaction_does_not_prevent_a_move(client):
    client.run_request("select set_config('app.tenant', '1', false)")
    with client.request():
        client.begin()
        assert [client.get_sqlstate(sql) for sql in ("select 1 / 0", WRITE)] == ["22012", "25P02"]
        client.rollback()
        assert client.fetch_scalar("select current_setting('app.tenant', true)") is None


def test_pipeline_continues_its_implicit_transaction_after_a_commit(database, pool):
    with pool.borrow(autocommit=True) as conn, pytest.raises(rpool.DataError), conn.pipeline():
        conn.execute("begin")
        conn.execute("commit")
        conn.execute("insert into item values (1) returning id").fetchone()
        conn.execute("select 1 / 0")
    assert database.fetch_scalar("select count(*) from item") == 0
