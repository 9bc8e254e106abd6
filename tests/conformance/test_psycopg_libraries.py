"""Unmodified libraries print the same under `replace_psycopg()` as on psycopg."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from .psycopg_runner import SUITE

PROGRAMS = Path(__file__).with_name("psycopg_libraries")
RUN_PROGRAM = """
import runpy, sys, psycopg
print(psycopg.Connection.__module__.partition(".")[0])
runpy.run_path(sys.argv[1], run_name="program")
"""


def run_program(postgres, name, driver):
    database = postgres.create_database("libraries")
    variables = {"PYTHONPATH": str(SUITE), "RPOOL_SUITE_DRIVER": driver}
    try:
        completed = subprocess.run(
            [sys.executable, "-c", RUN_PROGRAM, PROGRAMS / f"{name}.py"],
            env=os.environ | database.get_environment() | variables,
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )
    finally:
        postgres.drop_database(database)
    assert completed.returncode == 0, completed.stderr
    loaded_driver, *lines = completed.stdout.splitlines()
    assert loaded_driver == driver
    return lines


@pytest.mark.parametrize(
    ("name", "line_count"),
    [
        ("langgraph_checkpoints", 9),
        ("opentelemetry_spans", 10),
        ("peewee_models", 5),
        ("procrastinate_jobs", 4),
        ("sqlalchemy_and_django", 5),
    ],
)
def test_library_prints_same_as_on_psycopg(postgres, name, line_count):
    expected = run_program(postgres, name, "psycopg")
    assert len(expected) == line_count
    assert run_program(postgres, name, "rpool") == expected
