"""Checks for invalid memory access and for leaks in a PHP process."""

import json
import os
import subprocess
from pathlib import Path

from support.process import get_resource_usage

SUPPRESSIONS = Path(__file__).with_name("startup.supp")


def run_under_valgrind(php, script, environment, **options):
    """Return the JSON output of `script`, which must cause no valgrind error."""
    valgrind = ["valgrind", "--quiet", "--error-exitcode=99", "--leak-check=full"]
    valgrind += ["--show-leak-kinds=definite", "--errors-for-leak-kinds=definite"]
    valgrind += ["--num-callers=100", f"--suppressions={SUPPRESSIONS}"]
    completed = subprocess.run(
        [*valgrind, *php.build_command(script, **options)],
        env=os.environ
        | environment
        | {"USE_ZEND_ALLOC": "0", "ZEND_DONT_UNLOAD_MODULES": "1", "ROWS": "300"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert completed.returncode == 0, completed.stderr
    return json.loads(completed.stdout)


def assert_memory_is_stable(fpm, page, script, expected_output, request_count):
    """Request `page`, which prints 20, `request_count` times, and `script` after every 100th."""
    [worker] = fpm.list_worker_pids()

    def serve_and_measure_memory(count):
        for n in range(count):
            assert fpm.request_json(page, n=n) == 20
            if n % 100 == 0:
                assert fpm.request_json(script) == expected_output
        return get_resource_usage(worker)[0]

    baseline = serve_and_measure_memory(500)
    growth = serve_and_measure_memory(request_count) - baseline
    print(f"{baseline} kB, and {growth} kB more after {request_count} requests")
    assert growth < 200
