"""Smoke tests of `make demo` and `make bench`. Timings are not checked."""

import os
from dataclasses import replace

import pytest

from bench import workloads
from bench.cases import MAIN
from bench.environment import BenchmarkEnvironment
from bench.measure import Result, measure_case
from support import ROOT
from support.process import run_python


def run_script(*arguments):
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    return run_python(*arguments, cwd=ROOT, env=env, timeout=None).stdout


def test_demo_passes_all_steps():
    assert run_script(ROOT / "demo/main.py").count("  ok ") == 9


def test_one_benchmark_case_of_each_kind_returns_correct_results():
    names = ["php-transaction-1ms", "python-page-8", "asyncio-one", "php-first", "keeper-tls"]
    names += ["replaced-pipeline", "objects-16"]
    assert run_script("-m", "bench", "--quick", *names).count("results verified") == len(names)


def test_catalog_benchmark_measures_two_schema_sizes():
    assert run_script("-m", "bench.catalog", "--quick", "--count=10").count("peak RSS") == 2


def test_benchmark_fails_on_wrong_result():
    wrong_workload = workloads.build_select_workload("select 1, 'item 1', 1.01")
    case = replace(MAIN[0], workload=workloads.ONE_QUERY)
    case.targets = {"rpool": lambda environment: environment.start_php(wrong_workload, "rpool")}
    with (
        BenchmarkEnvironment() as environment,
        pytest.raises(AssertionError, match="rpool returned"),
    ):
        measure_case(environment, case, quick=True)


@pytest.mark.parametrize(("rpool_time", "expected_misses"), [(1.0, []), (1.1, ["under 2.3x"])])
def test_benchmark_goal_is_relative_to_fastest_peer(rpool_time, expected_misses):
    times = {"rpool": rpool_time, "slow": 9.0, "fast": 2.3, "bare wire": 0.5}
    result = Result(MAIN[0], {name: {"time": time, "spread": 0} for name, time in times.items()})
    assert list(result.list_missed_goals()) == expected_misses
