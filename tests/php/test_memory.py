"""No invalid memory access and no leak, in any order of object destruction."""

import hashlib
from pathlib import Path

import pytest

from .conftest import PRELUDE
from .memory_checks import assert_memory_is_stable, run_under_valgrind

LIFETIMES = Path(__file__).parent / "lifetimes.php"
EXPECTED_OUTPUT = [hashlib.md5(b"1").hexdigest(), False]


def test_valgrind_reports_no_errors(php, environment):
    assert run_under_valgrind(php, LIFETIMES, environment, ini=PRELUDE) == EXPECTED_OUTPUT


@pytest.mark.parametrize("request_count", [1500, pytest.param(100_000, marks=pytest.mark.long)])
def test_worker_memory_does_not_grow(start_fpm, environment, request_count):
    page = """
        $db = connect('', [PDO::ATTR_PERSISTENT => $_GET['n'] % 2]);
        $statement = $db->prepare('select n, md5(n::text) from generate_series(1, :rows::int) n');
        $statement->execute(['rows' => 20]);
        catchError(fn() =>
            $db->query('select * from item where id = ' . $_GET['n'] % 500 . ' / 0'));
        $db->beginTransaction();
        printJson(count($statement->fetchAll(PDO::FETCH_OBJ)));
    """
    environment["ROWS"] = "20"
    fpm = start_fpm()
    assert_memory_is_stable(fpm, page, LIFETIMES, EXPECTED_OUTPUT, request_count)


@pytest.mark.parametrize(
    "fetch",
    [
        "$statement->fetchAll(PDO::FETCH_OBJ)",
        "$statement->fetchAll(PDO::FETCH_COLUMN)",
        "$statement->fetchAll(PDO::FETCH_NAMED)",
        "while ($rows[] = $statement->fetch())",
        "@$db->pgsqlCopyToArray(\"(select repeat('x', 300) from generate_series(1, 90000))\")",
    ],
)
def test_shutdown_function_can_query_after_memory_limit_error(php, environment, fetch):
    script = f"""
        $db = connect();
        $statement = $db->prepare("select repeat('x', 300) from generate_series(1, ?::int)");
        register_shutdown_function(function () use ($statement) {{
            ini_set('memory_limit', '-1');
            $statement->execute([2]);
            echo count($statement->fetchAll());
        }});
        $statement->execute([90000]);
        {fetch};
    """
    completed = php.run(script, env=environment, ini=PRELUDE | {"memory_limit": "8M"}, check=False)
    assert "Allowed memory size of 8388608 bytes exhausted" in completed.stderr
    assert (completed.returncode, completed.stdout) == (255, "2")
