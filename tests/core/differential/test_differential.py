"""Random programs give the same results on one pooled connection as on fresh stock connections.

RPOOL_SEEDS=first:last selects the seeds of the long test.
"""

import os
import time
from contextlib import ExitStack, suppress

import psycopg
import pytest

from support.clients import (
    CATALOG_CHANGE_DELAY,
    DRIVERS,
    REFERENCE_DRIVERS,
    QueryError,
    create_client,
)
from support.postgres import PASSWORD, USER, Cluster
from support.wait import wait_until

from .program import ProgramGenerator
from .schema import ROLES, SCHEMA

LONG_SEEDS = range(*map(int, os.environ.get("RPOOL_SEEDS", "10:14").split(":")))
IS_RELEASE_BUILD = os.environ.get("PROFILE") == "release"
SERVERS = ["primary", "no_track_counts", "standby"]
# Fresh connections log in for each request, and SCRAM would take most of the test's time.
TRUST = ["host all all 127.0.0.0/8 trust"]


class ResultMismatch(AssertionError):
    pass


class ProgramRunner(ExitStack):
    """Runs steps with `driver`, in a database of its own. Migrations run on `primary`."""

    def __init__(self, primary, server, driver, user, env=None, **options):
        super().__init__()
        database = primary.create_database()
        self.migrator = self.enter_context(database.connect())
        self.standby = None if server is primary else self.enter_context(server.connect())
        assert self.migrate(SCHEMA) is None
        target = database.replace(port=server.port, user=user)
        self.client = self.enter_context(create_client(driver, target, env, **options))

    def migrate(self, script):
        try:
            self.migrator.execute(script)
        except psycopg.DatabaseError as error:
            return error.sqlstate
        if self.standby:
            # A transaction that wrote a logical message flushes all earlier WAL on commit.
            flush = "select pg_logical_emit_message(true, '', '')"
            lsn = self.migrator.execute(flush).fetchone()
            is_replayed = "select pg_last_wal_replay_lsn() >= %s"
            wait_until(lambda: self.standby.execute(is_replayed, lsn).fetchone()[0])
        return None

    def run_step(self, action, *arguments):
        """Return a value that describes the outcome."""
        try:
            match action:
                case "execute":
                    column_names, rows, row_count = self.client.execute(*arguments)
                    values = [[(type(value).__name__, str(value)) for value in row] for row in rows]
                    return column_names, values, row_count
                case "script" | "borrower_migrate":
                    return self.client.run_script(*arguments)
                case "migrate":
                    return self.migrate(*arguments)
                case "commit":
                    # Only rpool reports that the COMMIT of a failed transaction rolled back.
                    with suppress(QueryError):
                        self.client.commit()
                    return None
                case _:
                    return getattr(self.client, action)()
        except QueryError as error:
            return error.sqlstate or str(error)


def compare_with_fresh_connections(
    driver, server_kind, user, seed, round_count, env=None, **options
):
    """Raise `ResultMismatch` at the first step whose outcomes differ."""
    with ExitStack() as stack:
        settings = {"track_counts": "off"} if server_kind == "no_track_counts" else {}
        server = primary = stack.enter_context(Cluster(settings, TRUST))
        primary.run_sql(ROLES.format(password=PASSWORD))
        if server_kind == "standby":
            server = stack.enter_context(primary.start_standby())
        reference_driver = REFERENCE_DRIVERS.get(driver, driver)
        fresh = stack.enter_context(ProgramRunner(primary, server, reference_driver, user))
        pooled = stack.enter_context(ProgramRunner(primary, server, driver, user, env, **options))
        history, query_count, error_count = [], 0, 0
        program = ProgramGenerator(seed, can_migrate=server is primary and user == USER)
        for step in program.generate_steps(round_count):
            if step == ("wait",):
                time.sleep(CATALOG_CHANGE_DELAY)
                continue
            expected, actual = fresh.run_step(*step), pooled.run_step(*step)
            history.append(f"{step} -> {expected}"[:300])
            if actual != expected:
                raise ResultMismatch("\n".join([*history[-60:], f"rpool returned {actual}"]))
            if step[0] == "migrate" and "create schema generated" in step[1]:
                assert expected is None
            if step[0] == "execute":
                query_count += 1
                error_count += isinstance(expected, str)
        # Equal errors or uncached statements alone would prove little.
        assert error_count < query_count / 2
        stats = pooled.client.get_stats()
        assert stats["cache_hits"] > query_count / 10
        return stats


@pytest.mark.parametrize(
    ("driver", "server_kind", "user", "seed"),
    [
        (DRIVERS[0], "primary", USER, 0),
        (DRIVERS[-1], "primary", "app", 1),
        (DRIVERS[0], "no_track_counts", "app", 2),
        (DRIVERS[-1], "standby", "app", 3),
    ],
)
def test_pool_matches_fresh_connections(driver, server_kind, user, seed):
    compare_with_fresh_connections(driver, server_kind, user, seed, round_count=1)


@pytest.mark.skipif(IS_RELEASE_BUILD, reason="a release build ignores RPOOL_TEST_DISABLE")
@pytest.mark.parametrize(
    ("user", "seed"),
    [("app", 4), *(pytest.param(USER, seed, marks=pytest.mark.long) for seed in LONG_SEEDS)],
)
def test_session_that_moves_at_every_permitted_point_matches(user, seed):
    env = {"RPOOL_TEST_DISABLE": "attachment"}
    stats = compare_with_fresh_connections(
        "php", "primary", user, seed, 1, env, pool_mode="transaction"
    )
    assert stats["revocations"] > stats["borrows"]


@pytest.mark.long
@pytest.mark.parametrize("seed", LONG_SEEDS)
@pytest.mark.parametrize("server_kind", SERVERS)
def test_pool_matches_fresh_connections_over_many_rounds(driver, server_kind, seed):
    user = [USER, "app"][seed % 2]
    compare_with_fresh_connections(driver, server_kind, user, seed, round_count=4)


# Each mechanism, with a seed whose program depends on it early.
DISABLED_MECHANISM_SEEDS = {
    "validation": 1,
    "fingerprint": 1,
    "unresettable": 1,
    "sets_settings": 1,
    "folds_state": 1,
    "runs_plans": 1,
    "reads_settings": 1,
}


@pytest.mark.skipif(IS_RELEASE_BUILD, reason="a release build ignores RPOOL_TEST_DISABLE")
@pytest.mark.parametrize(("mechanism", "seed"), DISABLED_MECHANISM_SEEDS.items())
def test_disabled_mechanism_causes_mismatch(mechanism, seed):
    # The core reads the variable once in each process, and the PHP client is a new process.
    env = {"RPOOL_TEST_DISABLE": mechanism}
    with pytest.raises(ResultMismatch):
        compare_with_fresh_connections("php", "primary", "app", seed, round_count=1, env=env)
