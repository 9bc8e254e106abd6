#!/usr/bin/env bash
# usage: wheels.sh DIRECTORY PYTHON...
# Builds the sdist, and a manylinux wheel for each PYTHON: a program, or a version such as 3.14t,
# which need not be installed. zig links against glibc 2.17, the oldest that Rust supports.
source "$(dirname "$0")/common.sh"

dist=$1
ci/venv.sh build/venv-dist python3 --requirement ci/requirements-dist.txt
PATH=$PWD/build/venv-dist/bin:$PATH

rm -f "$dist"/rpool-*.whl "$dist"/rpool-*.tar.gz
maturin sdist --out "$dist"
maturin build --locked --profile "$PROFILE" --strip --features bundled-openssl \
    --zig --compatibility manylinux2014 --out "$dist" --interpreter "${@:2}"
