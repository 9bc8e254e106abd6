"""The catalog's fingerprint is planned once for each backend, and read once a second for a pool."""

import time
from contextlib import ExitStack

from support.clients import CATALOG_CHANGE_DELAY, create_client
from support.keeper import Keeper
from support.message_proxy import MessageProxy

DEFINE_PROBE = "create or replace function probe() returns text language sql as $$ select {} $$"
BACKEND_PID = "select pg_backend_pid()"
# It precedes each execution of the fingerprint.
DISABLE_JIT = "set_config('jit'"


def count_sql(proxy, fragment):
    return sum(fragment in sql for sql in proxy.list_sql())


def run_after_idling(client, sql):
    time.sleep(CATALOG_CHANGE_DELAY)
    return client.run_request(sql)


def test_check_after_idling_stays_prepared_and_detects_a_change(database):
    database.run_sql(DEFINE_PROBE.format("'old'"))
    with MessageProxy(database) as proxy, create_client("python", proxy) as client:
        client.warm_up("select probe()")
        assert run_after_idling(client, "select probe()") == "old"
        parse_count = count_sql(proxy, "fingerprint (")
        execution_count = count_sql(proxy, DISABLE_JIT)
        database.run_sql(DEFINE_PROBE.format("set_config('app.leak', 'new', false)"))
        assert run_after_idling(client, "select probe()") == "new"
        assert count_sql(proxy, DISABLE_JIT) > execution_count
        assert count_sql(proxy, "fingerprint (") == parse_count == 1
        assert client.run_request("select current_setting('app.leak', true)") is None


def test_check_is_prepared_again_after_deallocate_all(database):
    with create_client("python", database) as client:
        client.warm_up()
        backend_pid = run_after_idling(client, BACKEND_PID)
        client.run_request("deallocate all")
        assert run_after_idling(client, BACKEND_PID) == backend_pid
        assert not client.list_warnings()


def test_concurrent_clients_of_a_keeper_do_not_each_read_the_fingerprint(database):
    with MessageProxy(database) as proxy, Keeper() as keeper, ExitStack() as stack:
        options = {"keeper": keeper.socket, "max_size": 6}
        clients = [stack.enter_context(create_client("php", proxy, **options)) for _ in range(6)]
        execution_counts, previous_start = [], 0
        while sum(count > 0 for count in execution_counts) < 2:
            start, count_before = time.monotonic(), count_sql(proxy, DISABLE_JIT)
            with ExitStack() as requests:
                for client in clients:
                    requests.enter_context(client.request())
                    client.execute("select 1")
                # The fingerprint then becomes due while every client holds a connection.
                time.sleep(0.1)
            # After a stall of a second, each client has a reason to read it.
            if time.monotonic() - previous_start < 1:
                execution_counts.append(count_sql(proxy, DISABLE_JIT) - count_before)
            previous_start = start
    assert max(execution_counts) <= 2
