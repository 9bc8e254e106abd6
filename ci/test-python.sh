#!/usr/bin/env bash
# usage: test-python.sh VERSION PYTEST_ARGUMENT...
# Builds the module for one of conda-forge's CPythons, such as 3.10 or 3.14t, and runs pytest on it.
# Each gets the latest Django and SQLAlchemy that support it.
source "$(dirname "$0")/common.sh"

version=$1
venv=$PWD/build/venv$version
prefix=$(ci/conda.sh "python$version")
requirements=(--requirement pyproject.toml --all-extras --requirement ci/requirements-python.txt)
# mod_wsgi embeds the system's CPython.
excluded=(--ignore tests/python/test_mod_wsgi.py)
case $version in
*t) excluded+=(-k 'not gevent and not greenlets') ;; # gevent has no free-threaded build.
*) requirements+=(gevent) ;;
esac

ci/venv.sh "$venv" "$prefix/bin/python" "${requirements[@]}"
VIRTUAL_ENV=$venv "$venv/bin/maturin" develop --quiet --profile "$PROFILE"
"$venv/bin/pytest" "${PYTEST_OPTIONS[@]}" "${excluded[@]}" "${@:2}"
