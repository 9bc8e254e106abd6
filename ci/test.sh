#!/usr/bin/env bash
# Runs the suites on what is in build/: once directly, then the bindings' through a keeper.
# --extended adds a run through a keeper with TLS, psycopg's suite, and Django's with server-side binding.
source "$(dirname "$0")/common.sh"

BINDING_SUITES=(tests/php tests/python tests/adapters tests/core/freshness)
pytest=(build/venv/bin/pytest "${PYTEST_OPTIONS[@]}")

# PHP 8.5, PostgreSQL 18 and the other CPythons come from conda-forge.
# They are required in CI and optional elsewhere.
if [ -n "${CI:-}" ] || command -v micromamba >/dev/null; then
    has_conda=1
    ci/build.sh php85
    ci/conda.sh pg18 >/dev/null
else
    trap 'echo "Skipped, since micromamba is not installed: the tests on PHP 8.5, PostgreSQL 18 and other CPythons"' EXIT
    export RPOOL_PHP=/usr/bin/php:$PWD/build/php/rpool.so
    pytest+=(--ignore tests/python/test_pgvector.py -k 'not pg18')
fi

"${pytest[@]}" --durations 10 tests
"${pytest[@]}" --via=keeper "${BINDING_SUITES[@]}"

if [ "${1:-}" = --extended ]; then
    "${pytest[@]}" --via=keeper-tls "${BINDING_SUITES[@]}"
    "${pytest[@]}" --long tests/conformance -k 'test_django_suite_passes or fast'
fi

# Last, since each one rebuilds PyO3 in the shared target directory.
if [ -n "${has_conda:-}" ]; then
    ci/test-python.sh 3.10 tests/python
    ci/test-python.sh 3.15 tests/python tests/adapters
    ci/test-python.sh 3.14t tests/python
fi
