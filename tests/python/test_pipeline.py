"""`connection.pipeline()`: round trips, atomicity and errors."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import rpool
from rpool import errors
from rpool.pq import PipelineStatus, TransactionStatus
from support.message_proxy import MessageProxy
from support.wait import wait_until

INSERT = "insert into item values (%s)"


def list_ids(database):
    return [row[0] for row in database.run_sql("select id from item order by id")]


@pytest.fixture
def autocommit_conn(item_database):
    with rpool.connect(item_database.dsn(), autocommit=True) as conn:
        yield conn


class RoundTripProxy(MessageProxy):
    """Counts the client's writes that follow a response from the server."""

    round_trip_count = 0
    _has_response = True

    def transform_messages(self, messages):
        for message in messages:
            self.round_trip_count += self._has_response
            self._has_response = False
            yield message

    def _copy(self, server, client):
        while data := server.recv(65536):
            self._has_response = True
            client.sendall(data)


@pytest.mark.direct
@pytest.mark.parametrize("autocommit", [True, False])
def test_thirty_statements_take_one_round_trip(item_database, autocommit):
    with RoundTripProxy(item_database) as proxy:
        with rpool.connect(proxy.dsn(), autocommit=autocommit) as conn:
            conn.execute("select 1")
            conn.commit()
            count_before = proxy.round_trip_count
            with conn.pipeline():
                for number in range(15):
                    conn.execute(INSERT, [number])
                    cursor = conn.execute("select count(*) from item")
                conn.commit()
            assert proxy.round_trip_count - count_before == 1
            assert cursor.fetchall() == [(15,)]
            assert list_ids(item_database) == list(range(15))


def test_failing_autocommit_pipeline_commits_nothing(item_database, autocommit_conn):
    with pytest.raises(errors.UniqueViolation), autocommit_conn.pipeline():
        autocommit_conn.execute(INSERT, [1])
        autocommit_conn.execute(INSERT, [1])
    assert list_ids(item_database) == []


@pytest.mark.parametrize("query", ["select 1", "select array['ok'::mood]"])
def test_fetch_and_its_type_lookup_commit_nothing(item_database, query):
    item_database.run_sql("create type mood as enum ('ok')")
    with rpool.connect(item_database.dsn(), autocommit=True) as conn:
        with pytest.raises(errors.UniqueViolation), conn.pipeline():
            conn.execute(INSERT, [1])
            assert conn.execute(query).fetchone() in [(1,), (["ok"],)]
            conn.execute(INSERT, [1])
    assert list_ids(item_database) == []


def test_long_pipeline_is_sent_in_parts_and_stays_atomic(item_database, autocommit_conn):
    with pytest.raises(errors.UniqueViolation), autocommit_conn.pipeline():
        cursors = [autocommit_conn.execute(INSERT, [number]) for number in range(2500)]
        assert (cursors[0].rowcount, cursors[-1].rowcount) == (1, -1)
        autocommit_conn.execute(INSERT, [0])
    assert list_ids(item_database) == []


def test_statements_after_error_are_skipped_until_sync(item_database, autocommit_conn):
    conn = autocommit_conn
    with conn.pipeline() as pipeline:
        conn.execute(INSERT, [1])
        pipeline.sync()
        before_error = conn.execute("select 2")
        with pytest.raises(errors.UndefinedColumn, match="LINE 1: select missing"):
            conn.execute("select missing").fetchone()
        assert before_error.fetchone() == (2,)
        assert pipeline.status == conn.info.pipeline_status == PipelineStatus.ABORTED
        conn.execute(INSERT, [2])
        with pytest.raises(errors.PipelineAborted):
            pipeline.sync()
        conn.execute(INSERT, [3])
    assert list_ids(item_database) == [1, 3]


def test_transaction_blocks_nest_in_pipeline(item_database, autocommit_conn):
    conn = autocommit_conn
    with conn.pipeline(), conn.transaction():
        conn.execute(INSERT, [1])
        with pytest.raises(errors.UniqueViolation), conn.transaction():
            conn.execute(INSERT, [2])
            conn.execute(INSERT, [1])
        with conn.transaction():
            conn.execute(INSERT, [3])
            raise rpool.Rollback
        conn.execute(INSERT, [4])
    assert list_ids(item_database) == [1, 4]


def test_cursor_gets_only_its_last_statements_result(autocommit_conn):
    cursor = autocommit_conn.cursor()
    with pytest.raises(errors.DivisionByZero), autocommit_conn.pipeline():
        cursor.execute("select 1")
        cursor.execute("select 1 / 0")
    with pytest.raises(rpool.ProgrammingError, match="no result"):
        cursor.fetchone()


@pytest.mark.parametrize("cursor_class", [rpool.Cursor, rpool.ClientCursor])
def test_executemany_and_iteration_work_in_pipeline(autocommit_conn, cursor_class):
    counted, returning, iterated = (cursor_class(autocommit_conn) for _ in range(3))
    with autocommit_conn.pipeline():
        counted.executemany(INSERT, [[1], [2], [3]])
        returning.executemany(INSERT + " returning id", [[4], [5]], returning=True)
        assert [result.fetchone() for result in returning.results()] == [(4,), (5,)]
        assert list(iterated.execute("select count(*) from item")) == [(5,)]
    assert counted.rowcount == 3


def test_release_in_pipeline_commits_nothing_and_raises(item_database):
    conn = rpool.connect(item_database.dsn(), autocommit=True)
    with pytest.raises(rpool.OperationalError, match="closed"), conn.pipeline():
        conn.execute(INSERT + " returning id", [1]).fetchone()
        conn.execute(INSERT, [2])
        conn.close()
    assert list_ids(item_database) == []


def test_threads_share_pipeline(item_database, autocommit_conn):
    def insert_and_fetch(number):
        return autocommit_conn.execute(INSERT + " returning id", [number]).fetchone()[0]

    with autocommit_conn.pipeline(), ThreadPoolExecutor(4) as executor:
        assert list(executor.map(insert_and_fetch, range(200))) == list(range(200))
    assert list_ids(item_database) == list(range(200))


async def test_async_pipeline_is_atomic(item_database):
    async with await rpool.AsyncConnection.connect(item_database.dsn(), autocommit=True) as conn:
        with pytest.raises(errors.UniqueViolation):
            async with conn.pipeline() as pipeline:
                await conn.execute(INSERT, [1])
                await pipeline.sync()
                cursor = await conn.execute(INSERT + " returning id", [2])
                assert [row async for row in cursor] == [(2,)]
                await conn.execute(INSERT, [1])
    assert list_ids(item_database) == [1]


async def test_cancelled_async_pipeline_commits_nothing(item_database):
    async def run_pipeline():
        async with conn.pipeline():
            await conn.execute(INSERT, [1])
            await (await conn.execute("select pg_sleep(200)")).fetchone()

    async with await rpool.AsyncConnection.connect(item_database.dsn(), autocommit=True) as conn:
        task = asyncio.create_task(run_pipeline())
        await asyncio.to_thread(wait_until, lambda: item_database.find_backends_running("pg_sleep"))
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert conn.info.transaction_status == TransactionStatus.IDLE
    assert list_ids(item_database) == []
