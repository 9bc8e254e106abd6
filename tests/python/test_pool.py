import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import rpool
from support.process import run_python
from support.queries import fetch_item_ids, fetch_scalar
from support.service import allocate_port
from support.wait import wait_for_stats, wait_until


def test_context_manager_commits_and_backend_is_reused(item_database):
    with rpool.Pool(item_database.url(), max_size=1) as pool:
        with pool.borrow() as conn:
            conn.execute("insert into item values (%s, %s)", [1, "pen"])
            pid = conn.info.backend_pid
            assert fetch_item_ids(item_database) == []
        assert fetch_item_ids(item_database) == [1]
        with pool.borrow() as conn:
            assert fetch_scalar(conn, "select pg_backend_pid()") == pid


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt, SystemExit])
def test_exception_rolls_back(item_database, error):
    with rpool.Pool(item_database.dsn()) as pool:
        with pytest.raises(error), pool.borrow() as conn:
            conn.execute("insert into item values (1); lock table item")
            raise error
        assert conn.closed
        assert fetch_item_ids(item_database) == []


def test_autocommit_applies_to_one_borrow(item_database):
    with rpool.Pool(item_database.dsn(), max_size=1) as pool:
        with pool.borrow(autocommit=True) as conn:
            conn.execute("insert into item values (1)")
            assert fetch_item_ids(item_database) == [1]
        with pool.borrow() as conn:
            assert not conn.autocommit


def test_exit_with_failed_transaction_raises(item_database):
    with (
        pytest.raises(rpool.errors.InFailedSqlTransaction),
        rpool.connect(item_database.dsn()) as conn,
    ):
        conn.execute("insert into item values (1)")
        with pytest.raises(rpool.IntegrityError):
            conn.execute("insert into item values (1)")
    assert conn.closed
    assert fetch_item_ids(item_database) == []


def test_exit_with_lost_connection_raises(item_database):
    with pytest.raises(rpool.OperationalError), rpool.connect(item_database.dsn()) as conn:
        conn.execute("insert into item values (1)")
        item_database.kill_backends()
        with pytest.raises(rpool.OperationalError):
            conn.execute("select 1")
        assert conn.broken and conn.closed
    assert fetch_item_ids(item_database) == []


def end_by_release(pool, conn):
    pool.release(conn.pop())


def end_by_close(pool, conn):
    conn.pop().close()


def end_by_exception(pool, conn):
    with pytest.raises(ZeroDivisionError), conn.pop():
        raise ZeroDivisionError


def end_by_dropping_reference(pool, conn):
    with pytest.warns(ResourceWarning, match=r"borrowed at .*test_pool.py:\d+ was never released"):
        conn.clear()


def end_by_cycle_collection(pool, conn):
    conn[0].cycle = conn[0].cursor()
    with pytest.warns(ResourceWarning):
        conn.clear()
        gc.collect()


@pytest.mark.parametrize(
    "end_borrow",
    [
        end_by_release,
        end_by_close,
        end_by_exception,
        end_by_dropping_reference,
        end_by_cycle_collection,
    ],
)
@pytest.mark.parametrize("temp_table", [False, True])
def test_next_borrower_sees_no_session_state(item_database, end_borrow, temp_table):
    item_database.run_sql("create sequence counter; grant all on item to pg_monitor")
    with rpool.Pool(item_database.dsn(), max_size=1) as pool:
        held = [pool.borrow()]
        pid = held[0].info.backend_pid
        held[0].execute(
            f"""
            set work_mem = '77MB'; listen news; select pg_advisory_lock(1), nextval('counter');
            declare kept cursor with hold for select 1; prepare mine as select 1;
            {"create temp table scratch ();" if temp_table else ""}
            notify news; set session authorization pg_monitor
            """
        )
        held[0].commit()
        held[0].execute("insert into item values (1); lock table item")
        end_borrow(pool, held)

        assert fetch_item_ids(item_database) == []
        wait_until(lambda: item_database.fetch_scalar("select pg_try_advisory_lock(1)"))
        with pool.borrow(autocommit=True) as conn:
            assert conn.info.backend_pid == pid
            state = conn.execute(
                "select current_user, session_user, current_setting('work_mem'),"
                " to_regclass('scratch'), (select count(*) from pg_listening_channels()),"
                " (select count(*) from pg_cursors where name = 'kept'),"
                " (select count(*) from pg_prepared_statements where from_sql)"
            )
            assert state.fetchall() == [
                (item_database.user, item_database.user, "4MB", None, 0, 0, 0)
            ]
            assert list(conn.notifies(timeout=0)) == []
            with pytest.raises(rpool.errors.ObjectNotInPrerequisiteState):
                conn.execute("select currval('counter')")


def test_released_connection_is_closed_but_fetched_rows_remain(shared_database):
    with rpool.connect(shared_database.dsn()) as conn:
        cursor = conn.execute("select generate_series(1, 3)")
        copy = conn.cursor().copy("copy item from stdin")
    assert cursor.fetchall() == [(1,), (2,), (3,)]
    operations = [
        conn.cursor,
        conn.commit,
        conn.rollback,
        conn.transaction().__enter__,
        copy.__enter__,
        lambda: conn.execute("select 1"),
        lambda: cursor.execute("select 1"),
        lambda: cursor.executemany("select %s", [[1]]),
        lambda: list(cursor.stream("select 1")),
        lambda: list(conn.notifies(timeout=0)),
        lambda: conn.info.backend_pid,
    ]
    for operation in operations:
        with pytest.raises(rpool.OperationalError, match="the connection is closed"):
            operation()
    conn.close()
    conn.cancel()


def test_exhausted_pool_times_out_with_counts_and_keeps_connections(database):
    with rpool.Pool(database.dsn(), max_size=5) as pool:
        held = [pool.borrow() for _ in range(5)]
        pids = sorted(conn.info.backend_pid for conn in held)
        started = time.monotonic()
        with pytest.raises(rpool.PoolTimeout, match=r"(?s)5 borrowed.*test_pool.py:\d+") as timeout:
            pool.borrow(0.2)
        assert time.monotonic() - started >= 0.2
        assert isinstance(timeout.value, rpool.OperationalError)
        for conn in held:
            pool.release(conn)
        wait_for_stats(pool, idle=5)
        assert database.list_backend_pids() == pids
        with rpool.connect(database.dsn(application_name="other"), max_size=5) as other:
            assert other.info.backend_pid not in pids


def test_equivalent_connection_strings_share_pool(database):
    with rpool.connect(database.url(max_size=1)) as conn:
        pid = conn.info.backend_pid
    with rpool.connect(**database.get_options(), max_size=1) as conn:
        assert conn.info.backend_pid == pid


@pytest.mark.session_mode
def test_waiting_threads_are_served_in_fifo_order(database):
    served = []

    def borrow_and_record(index):
        with pool.borrow():
            served.append(index)

    with rpool.Pool(database.dsn(), max_size=1) as pool, ThreadPoolExecutor(8) as threads:
        with pool.borrow():
            for index in range(8):
                threads.submit(borrow_and_record, index)
                wait_for_stats(pool, waiting=index + 1)
        borrow_and_record(8)
    assert served == list(range(9))


def test_threads_get_their_own_results_from_pool_or_shared_connection(shared_database):
    def query_pool(number):
        with pool.borrow() as conn:
            return fetch_scalar(conn, "select %s::jsonb", [{"n": number}])["n"]

    def query_shared_connection(number):
        return fetch_scalar(conn, "select %s::jsonb", [{"n": number}])["n"]

    with rpool.Pool(shared_database.dsn(), max_size=4) as pool, ThreadPoolExecutor(16) as threads:
        assert list(threads.map(query_pool, range(1000))) == list(range(1000))
        with pool.borrow() as conn:
            assert list(threads.map(query_shared_connection, range(1000))) == list(range(1000))


def test_parked_transaction_commits_atomically(item_database):
    with rpool.Pool(item_database.dsn()) as pool:
        with pool.borrow() as conn, conn.transaction():
            conn.execute("insert into item values (1)")
            token = pool.park(conn)
        assert conn.closed
        with pool.borrow() as between:
            assert fetch_scalar(between, "select count(*) from item") == 0
        with pool.resume(token) as conn:
            conn.execute("insert into item values (2)")
        assert fetch_item_ids(item_database) == [1, 2]
        for invalid_token in [token, "", "no such\0token"]:
            with pytest.raises(rpool.OperationalError):
                pool.resume(invalid_token)


def test_parked_transaction_is_rolled_back_after_park_timeout(item_database):
    with rpool.Pool(item_database.dsn(), park_timeout=0.1) as pool:
        conn = pool.borrow()
        conn.execute("insert into item values (1); lock table item")
        token = pool.park(conn)
        assert fetch_item_ids(item_database) == []
        with pytest.raises(rpool.OperationalError):
            pool.resume(token)


def test_failed_park_keeps_connection_borrowed(shared_database):
    with rpool.Pool(shared_database.dsn()) as pool, pool.borrow() as conn:
        with pytest.raises(rpool.ProgrammingError, match="no open transaction"):
            pool.park(conn)
        assert fetch_scalar(conn, "select 1") == 1


def test_release_to_other_pool_is_rejected(shared_database):
    with rpool.connect(shared_database.dsn()) as conn, pytest.raises(rpool.ProgrammingError):
        rpool.Pool(shared_database.dsn(), max_size=3).release(conn)


def test_clear_retires_idle_connections_now_and_borrowed_on_release(database):
    with rpool.Pool(database.dsn()) as pool:
        with pool.borrow() as held:
            pool.borrow().close()
            wait_for_stats(pool, idle=1)
            pool.clear()
            wait_until(lambda: database.list_backend_pids() == [held.info.backend_pid])
            assert fetch_scalar(held, "select 1") == 1
        wait_until(lambda: database.list_backend_pids() == [])


@pytest.mark.direct
def test_closing_last_handle_clears_pool(database):
    first, second = rpool.Pool(database.dsn()), rpool.Pool(database.dsn())
    with first.borrow() as conn:
        pid = conn.info.backend_pid
    first.close()
    with pytest.raises(rpool.PoolClosed):
        first.borrow()
    with second.borrow() as conn:
        assert conn.info.backend_pid == pid
    second.close()
    wait_until(lambda: database.list_backend_pids() == [])


def test_killed_idle_backend_is_replaced_without_error(database):
    with rpool.Pool(database.dsn()) as pool:
        pool.borrow().close()
        wait_for_stats(pool, idle=1)
        database.kill_backends()
        with pool.borrow() as conn:
            assert fetch_scalar(conn, "select 1") == 1


@pytest.mark.parametrize(
    ("change", "error", "expected_message"),
    [
        ({"password": "wrong-secret"}, rpool.OperationalError, "password authentication failed"),
        ({"dbname": "nowhere"}, rpool.OperationalError, '"nowhere" does not exist'),
        ({"port": "free"}, rpool.OperationalError, "Connection refused"),
        ({"port": "many"}, rpool.ProgrammingError, "port"),
        ({"max_sise": 3}, rpool.ProgrammingError, "max_sise"),
        ({"max_size": -1}, rpool.ProgrammingError, "max_size"),
        ({"borrow_timeout": float("nan")}, rpool.ProgrammingError, "borrow_timeout"),
    ],
)
def test_invalid_option_error_names_cause_and_omits_password(
    postgres, change, error, expected_message
):
    if change.get("port") == "free":
        change = {"port": allocate_port()}
    with pytest.raises(error, match=expected_message) as raised:
        rpool.connect(postgres.url(), **change)
    assert not isinstance(raised.value, rpool.PoolTimeout)
    output = repr(raised.value) + repr(vars(raised.value))
    assert postgres.password not in output and "wrong-secret" not in output


@pytest.mark.parametrize(
    "conninfo", ["postgresql://u:hunter2@[::1/db", "password=hunter2 host", "password='hunter2"]
)
def test_invalid_connection_string_error_omits_password(conninfo):
    with pytest.raises(rpool.ProgrammingError) as raised:
        rpool.Pool(conninfo)
    assert "hunter2" not in str(raised.value)


@pytest.mark.direct
def test_password_callback_is_called_for_each_new_connection(database):
    class PasswordProvider:
        current = "first"
        calls = 0

        def password(self):
            self.calls += 1
            return self.current

    provider, role = PasswordProvider(), f"rotating_{database.dbname}"
    database.run_sql(f"create role {role} login password 'first'")
    dsn = database.dsn(user=role, password=None)
    with rpool.connect(dsn, password=provider.password) as old:
        database.run_sql(f"alter role {role} password 'second'")
        provider.current = "second"
        with rpool.connect(dsn, password=provider.password) as new:
            assert fetch_scalar(old, "select 1") == fetch_scalar(new, "select 1")
    rpool.connect(dsn, password=provider.password).close()
    assert provider.calls == 2


@pytest.mark.direct
def test_password_callback_exception_is_reported(database):
    def password():
        raise LookupError("the vault is sealed")

    with pytest.raises(rpool.OperationalError, match="LookupError: the vault is sealed"):
        rpool.connect(database.dsn(password=None), password=password)


def test_forked_child_uses_own_pool_and_keeps_parent_connections_intact(
    item_database, write_script
):
    source = """
        import os, sys, rpool

        pool = rpool.Pool(sys.argv[1])
        borrowed, parked, idle = pool.borrow(), pool.borrow(), pool.borrow()
        pids = {borrowed.info.backend_pid, parked.info.backend_pid}
        borrowed.execute("insert into item values (1)")
        parked.execute("insert into item values (2)")
        token = pool.park(parked)
        idle.close()
        if os.fork() == 0:
            try:
                borrowed.execute("select 1")
            except rpool.ProgrammingError as error:
                assert "parent process" in str(error)
            else:
                sys.exit("the child used its parent's connection")
            borrowed.close()
            with pool.borrow() as conn:
                assert conn.info.backend_pid not in pids
                conn.execute("insert into item values (3)")
            sys.exit()
        assert os.wait()[1] == 0
        borrowed.commit()
        borrowed.close()
        with pool.resume(token), pool.borrow() as conn:
            conn.execute("insert into item values (4)")
    """
    run_python(write_script(source), item_database.dsn())
    assert fetch_item_ids(item_database) == [1, 2, 3, 4]


def test_process_exits_cleanly_with_connections_in_every_state(item_database, write_script):
    source = """
        import atexit, sys, threading, rpool

        pool = rpool.Pool(sys.argv[1], min_size=2)
        atexit.register(lambda: print(pool.borrow().execute("select 'late'").fetchone()[0]))
        forgotten = pool.borrow()
        forgotten.execute("insert into item values (1)")
        busy = threading.Event()

        def query_forever():
            while True:
                with pool.borrow() as conn:
                    conn.execute("select 1")
                busy.set()

        threading.Thread(target=query_forever, daemon=True).start()
        busy.wait()
    """
    completed = run_python(write_script(source), item_database.dsn())
    assert (completed.stdout, completed.stderr) == ("late\n", "")
    assert fetch_item_ids(item_database) == []


def test_gil_is_released_while_waiting_for_server(database):
    with rpool.connect(database.dsn()) as holder, rpool.connect(database.dsn()) as waiter:
        holder.execute("select pg_advisory_xact_lock(1)")
        thread = threading.Thread(target=waiter.execute, args=["select pg_advisory_xact_lock(1)"])
        thread.start()
        wait_until(lambda: database.fetch_scalar("select count(*) from pg_locks where not granted"))
        assert waiter.info.transaction_status == rpool.pq.TransactionStatus.ACTIVE
        holder.commit()
        thread.join()


def test_info_is_readable_while_other_thread_sends_query(shared_database):
    with rpool.connect(shared_database.dsn()) as conn, ThreadPoolExecutor(1) as threads:
        sql, text = "select length(%s)", "x" * 100_000
        lengths = threads.submit(lambda: {fetch_scalar(conn, sql, [text]) for _ in range(100)})
        while not lengths.done():
            assert conn.info.dbname == shared_database.dbname
        assert lengths.result() == {len(text)}
