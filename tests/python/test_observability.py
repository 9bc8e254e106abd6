import contextlib
import inspect
import logging
import re

import pytest

import rpool
from support.process import run_python
from support.wait import wait_for_stats, wait_until


@pytest.mark.session_mode
def test_stats_count_events_exactly(item_database):
    with rpool.Pool(item_database.dsn(), max_size=2) as pool:
        assert not any(pool.stats().values())

        with pool.borrow(autocommit=True) as conn:
            for query in ["select id from item"] * 3 + ["select * from item"] * 2:
                conn.execute(query)
            item_database.run_sql("alter table item add price numeric")
            conn.execute("select * from item")
        wait_for_stats(pool, borrows=1, opened=1, resets=1, idle=1, borrowed=0)
        wait_for_stats(pool, cache_misses=4, cache_hits=2, cache_retries=1)

        first, second = pool.borrow(), pool.borrow()
        with pytest.raises(rpool.PoolTimeout):
            pool.borrow(0.01)
        first.execute("insert into item values (1)")
        token = pool.park(first)
        wait_for_stats(
            pool, borrows=3, opened=2, timeouts=1, idle=0, borrowed=1, parked=1, waiting=0
        )

        pool.resume(token).close()
        with pytest.warns(ResourceWarning):
            del second
        wait_for_stats(
            pool, abandoned_transactions=1, reclaimed_leaks=1, resets=3, idle=2, parked=0
        )

        pool.borrow().retire()
        wait_for_stats(pool, retired=1, retired_discarded=1, size=1)
        pool.clear()
        wait_for_stats(pool, retired=2, retired_cleared=1, size=0, opened=2)

        stats = pool.stats()
        for name in ["wait_time", "use_time", "connect_time"]:
            assert 0 < stats[f"{name}_p50"] <= stats[f"{name}_p99"] <= stats[f"{name}_max"]


def test_rollback_on_exception_is_not_counted_as_abandoned(item_database):
    with rpool.Pool(item_database.dsn()) as pool:
        with contextlib.suppress(ValueError), pool.borrow() as conn:
            conn.execute("insert into item values (1)")
            raise ValueError
        wait_for_stats(pool, resets=1, abandoned_transactions=0)


def test_metrics_match_stats(database):
    def get_sample(name, labels=""):
        samples = re.findall(rf"^{name}{{(.*)}} (\S+)$", rpool.metrics(), re.MULTILINE)
        pool_label = f'/{database.dbname}"'
        (value,) = (
            float(value)
            for sample_labels, value in samples
            if pool_label in sample_labels and labels in sample_labels
        )
        return value

    with rpool.Pool(database.dsn(), max_size=1) as pool, pool.borrow():
        with pytest.raises(rpool.PoolTimeout):
            pool.borrow(0)
        wait_for_stats(pool, timeouts=1)
        assert get_sample("db_client_connection_count", 'state="used"') == 1
        assert get_sample("db_client_connection_count", 'state="idle"') == 0
        assert get_sample("db_client_connection_timeouts_total") == 1


@pytest.mark.parametrize("entry_point", ["pool", "connect"])
def test_leak_warning_names_borrow_call_site(database, caplog, entry_point):
    dsn = database.dsn(leak_warning=0.05)
    line = inspect.currentframe().f_lineno + 1
    with rpool.Pool(dsn).borrow() if entry_point == "pool" else rpool.connect(dsn):
        record = wait_until(
            lambda: [r for r in caplog.records if f"{__file__}:{line}" in r.message]
        )[0]
    assert (record.name, record.levelno) == ("rpool", logging.WARNING)


async def test_timeout_names_async_borrow_call_site(database):
    async with rpool.AsyncPool(database.dsn(), max_size=1) as pool:
        line = inspect.currentframe().f_lineno + 1
        async with pool.borrow():
            with pytest.raises(rpool.PoolTimeout, match=f"test_observability.py:{line}"):
                await pool.borrow(0)


@pytest.mark.direct
def test_pool_events_are_logged(database, caplog):
    def find_records(fragment):
        return [r for r in caplog.records if database.dbname in r.message and fragment in r.message]

    with caplog.at_level(logging.DEBUG, "rpool"), rpool.Pool(database.dsn()) as pool:
        pool.borrow().retire()
        wait_until(lambda: find_records("opened") and find_records("retiring"))


@pytest.mark.session_mode
def test_outputs_omit_password_and_escape_names(postgres, caplog):
    database = postgres.create_database("odd\n\x1b[31m'name")
    with caplog.at_level(logging.DEBUG, "rpool"):
        pool = rpool.Pool(database.url(), max_size=1, leak_warning=0.01)
        with pool, pool.borrow() as conn:
            with pytest.raises(rpool.PoolTimeout) as timeout:
                pool.borrow(0.05)
            wait_until(lambda: __file__ in caplog.text)
            objects = [
                pool,
                vars(pool),
                conn,
                vars(conn),
                conn.cursor(),
                conn.info.get_parameters(),
            ]
            objects += [pool.stats(), timeout.value, rpool.AsyncPool(database.dsn())]
            output = "".join([*map(repr, objects), *caplog.messages, str(timeout.value)])
            assert postgres.password not in output + conn.info.dsn + rpool.metrics()
            assert output.isprintable() and "\x1b" not in rpool.metrics()
    postgres.drop_database(database)


def test_import_starts_no_thread_and_needs_no_dependency(write_script):
    source = """
        import os, sys

        before = set(sys.modules)
        import rpool

        pool = rpool.Pool("host=127.0.0.1")
        assert len(os.listdir("/proc/self/task")) == 1
        imported = {name.partition(".")[0] for name in set(sys.modules) - before}
        assert {name for name in imported if name[0] != "_"} - sys.stdlib_module_names == {"rpool"}
        assert "asyncio" not in imported and "libpq" not in open("/proc/self/maps").read()
    """
    run_python(write_script(source))
