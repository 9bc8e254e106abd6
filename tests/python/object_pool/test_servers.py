"""Object pools of real MariaDB and Redis connections."""

import asyncio
import gc
import os
import time

import pytest
import redis
import redis.asyncio

import rpool
from support.concurrency import run_in_thread
from support.mariadb import MariaDb
from support.process import run_python_source
from support.redis_server import RedisServer
from support.service import LOOPBACK
from support.wait import wait_for_stats, wait_until

pytestmark = pytest.mark.direct


class MariaDbDriver(MariaDb):
    def fetch_value(self, connection, sql):
        with connection.cursor() as cursor:
            cursor.execute(sql)
            return cursor.fetchone()[-1]

    def fetch_id(self, connection):
        return self.fetch_value(connection, "select connection_id()")

    def count_clients(self, connection):
        return int(self.fetch_value(connection, "show status like 'Threads_connected'"))

    def set_state(self, connection, value):
        connection.query(f"set @state = {connection.escape(value)}")

    def fetch_state(self, connection):
        return self.fetch_value(connection, "select @state")

    def disconnect(self, connection):
        connection.close()


class RedisDriver(RedisServer):
    def connect(self):
        # Without retries, so that the client does not reconnect by itself.
        return redis.Redis(
            LOOPBACK, self.port, single_connection_client=True, retry=None, decode_responses=True
        )

    def fetch_id(self, connection):
        return connection.client_id()

    def count_clients(self, connection):
        return len(connection.client_list())

    def set_state(self, connection, value):
        connection.client_setname(value or "")

    def fetch_state(self, connection):
        return connection.client_getname()

    def disconnect(self, connection):
        connection.close()


@pytest.fixture(scope="module", params=[MariaDbDriver, RedisDriver], ids=["mariadb", "redis"])
def server(request):
    with request.param() as server:
        yield server


@pytest.fixture(scope="module")
def redis_server():
    with RedisServer() as server:
        yield server


def create_pool(server, **options):
    return rpool.ObjectPool(
        server.connect,
        check=server.fetch_id,
        reset=lambda connection: server.set_state(connection, None),
        close=server.disconnect,
        **options,
    )


def fetch_borrowed_id(server, pool):
    with pool.borrow() as connection:
        return server.fetch_id(connection)


def test_connection_is_reset_and_reused(server):
    with create_pool(server) as pool:
        with pool.borrow() as connection:
            first_id = server.fetch_id(connection)
            server.set_state(connection, "tenant")
            assert server.fetch_state(connection) == "tenant"
        with pool.borrow() as connection:
            assert server.fetch_id(connection) == first_id
            assert server.fetch_state(connection) is None


def test_waiters_are_served_in_arrival_order(server):
    served = []

    def borrow(index):
        with pool.borrow() as connection:
            served.append((index, server.fetch_id(connection)))

    with create_pool(server, max_size=1) as pool:
        with pool.borrow() as connection:
            connection_id, waiters = server.fetch_id(connection), []
            for index in range(8):
                waiters.append(run_in_thread(borrow, index))
                wait_for_stats(pool, waiting=index + 1)
        for waiter in waiters:
            waiter.result()
    assert served == [(index, connection_id) for index in range(8)]


def test_server_sees_max_size_connections_and_none_after_close(server):
    def count_clients():
        with pool.borrow() as connection:
            time.sleep(0.002)
            return server.count_clients(connection)

    observer = server.connect()
    wait_until(lambda: server.count_clients(observer) == 1)
    with create_pool(server, max_size=3) as pool:
        workers = [run_in_thread(lambda: [count_clients() for _ in range(10)]) for _ in range(12)]
        assert max(max(worker.result()) for worker in workers) <= 4
        with pool.borrow(), pool.borrow(), pool.borrow():
            with pytest.raises(rpool.PoolTimeout, match="max_size=3: 3 borrowed"):
                pool.borrow(timeout=0.01)
            assert server.count_clients(observer) == 4
    wait_until(lambda: server.count_clients(observer) == 1)
    server.disconnect(observer)


def test_connections_are_replaced_after_a_server_restart(server):
    with create_pool(server, max_size=2) as pool:
        with pool.borrow() as first, pool.borrow() as second:
            pass
        server.stop()
        with pytest.raises(Exception, match="refused"):
            pool.borrow()
        assert pool.stats()["retired_lost"] == 2
        server.start()
        with pool.borrow() as third:
            pass
        server.stop()
        server.start()
        with pool.borrow() as fourth:
            assert server.fetch_id(fourth)
        assert len({id(first), id(second), id(third), id(fourth)}) == 4


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_child_starts_empty_and_leaves_the_parents_connections_open(server):
    with create_pool(server, max_size=2) as pool:
        lease = pool.borrow()
        parent_ids = {server.fetch_id(lease.object), fetch_borrowed_id(server, pool)}
        server.set_state(lease.object, "parent")
        if (pid := os.fork()) == 0:
            status = 1
            try:
                assert pool.stats()["size"] == 0
                assert fetch_borrowed_id(server, pool) not in parent_ids
                with pytest.raises(rpool.ProgrammingError, match="before a fork"):
                    lease.__enter__()
                pool.release(lease)
                pool.close()
                gc.collect()
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(pid, 0)[1] == 0
        assert server.fetch_state(lease.object) == "parent"
        assert {server.fetch_id(lease.object), fetch_borrowed_id(server, pool)} == parent_ids
        pool.release(lease)


async def test_asyncio_connections_are_limited_and_replaced(redis_server, loop_module):
    async def connect():
        return await redis.asyncio.Redis(
            host=LOOPBACK, port=redis_server.port, single_connection_client=True, retry=None
        )

    async def fetch_id(index):
        async with pool.borrow() as client:
            served.append(index)
            return await client.client_id()

    served, client_class = [], redis.asyncio.Redis
    pool = rpool.AsyncObjectPool(
        connect, check=client_class.ping, close=client_class.aclose, max_size=1
    )
    async with pool:
        assert len(set(await asyncio.gather(*map(fetch_id, range(20))))) == 1
        assert served == list(range(20))
        redis_server.stop()
        redis_server.start()
        assert await fetch_id(0)
        assert (pool.stats()["opened"], pool.stats()["retired_lost"]) == (2, 1)


def test_greenlets_share_connections_on_one_thread(redis_server):
    source = """
        from gevent import monkey
        monkey.patch_all()
        import sys, gevent, redis, rpool

        get_thread_id = monkey.get_original("_thread", "get_ident")
        thread_ids = set()

        def connect():
            thread_ids.add(get_thread_id())
            return redis.Redis("127.0.0.1", int(sys.argv[1]), single_connection_client=True)

        def close(client):
            client.close()
            print("closed", thread_ids == {get_thread_id()})

        def fetch_id():
            with pool.borrow() as client:
                return client.client_id()

        pool = rpool.ObjectPool(connect, check=redis.Redis.ping, close=close, max_size=2)
        greenlets = [gevent.spawn(fetch_id) for _ in range(50)]
        print(len({greenlet.get() for greenlet in greenlets}))
        with gevent.Timeout(0.01, False), pool.borrow() as client:
            client.blpop("empty")
        print(pool.stats()["retired_cancelled"])
    """
    output = run_python_source(source, redis_server.port)
    assert output.splitlines() == ["2", "1", "closed True", "closed True"]
