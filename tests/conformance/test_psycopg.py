"""psycopg's and psycopg_pool's suites, under `replace_psycopg()` and on psycopg itself."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from support.postgres import Cluster

from . import psycopg_runner
from .psycopg_known_failures import KNOWN_FAILURES
from .upstream_suites import get_failed_tests, get_passed_tests


def find_known_failure(test):
    """Return the entry of `KNOWN_FAILURES` for a pytest node id, or `None`."""
    module, *_, name = re.sub(r"\btest_|_async(?=[._])|\.py|\[.*", "", test, flags=re.S).split("::")
    return next((key for key in [(module, name), (module, "*")] if key in KNOWN_FAILURES), None)


def run_suites(drivers, arguments):
    """Run the suite on each driver at the same time, and return the outcomes of each."""
    with ExitStack() as stack:
        # Prepared transactions' names are unique in a cluster, so each run has its own.
        clusters = {driver: stack.enter_context(Cluster()) for driver in drivers}
        executor = stack.enter_context(ThreadPoolExecutor())
        runs = [
            executor.submit(psycopg_runner.run_suite, cluster, driver, arguments)
            for driver, cluster in clusters.items()
        ]
        return [run.result()[0] for run in runs]


@pytest.mark.parametrize(
    ("arguments", "min_passed"),
    [
        pytest.param(["-m", "not slow and not timing"], 4300, marks=pytest.mark.long, id="fast"),
        pytest.param(["--timeout=300"], 4850, marks=pytest.mark.long, id="all"),
    ],
)
@pytest.mark.timeout(1800)
def test_replacement_passes_90_percent_of_what_psycopg_passes(arguments, min_passed):
    reference, outcomes = run_suites(["psycopg", "rpool"], arguments)
    expected = get_passed_tests(reference)
    failed = expected - get_passed_tests(outcomes)
    print(f"psycopg passes {len(expected)} tests, and rpool {len(expected - failed)} of them")
    assert len(expected) >= min_passed
    assert len(failed) <= 0.1 * len(expected)

    # Some of the suite's tests measure milliseconds, which a busy machine can miss.
    unlisted = sorted(test for test in failed if not find_known_failure(test))
    if 0 < len(unlisted) <= 20:
        paths = [f"tests/{test}" for test in unlisted]
        outcomes |= run_suites(["rpool"], ["--timeout=300", *paths])[0]
    unlisted = [test for test in unlisted if outcomes.get(test) != "passed"]
    assert not unlisted, "\n\n".join(
        f"{test}\n{outcomes.get(test, 'not collected')[-1000:]}" for test in unlisted[:20]
    )

    obsolete = set(map(find_known_failure, expected)) - {None}
    obsolete -= set(map(find_known_failure, get_failed_tests(outcomes) | failed))
    assert not obsolete, "these known failures passed"
