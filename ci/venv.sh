#!/usr/bin/env bash
# usage: venv.sh DIRECTORY PYTHON REQUIREMENT_ARGUMENT...
# Makes a virtualenv. uv links packages from its cache, so every one after the first is quick.
source "$(dirname "$0")/common.sh"

venv=$1 python=$2
uv=$CACHE/uv/bin/uv
(
    flock 9
    if [ ! -x "$uv" ]; then
        python3 -m venv "$CACHE/uv"
        "$CACHE/uv/bin/pip" install --quiet uv
    fi
) 9>"$CACHE/uv.lock"

[ -x "$venv/bin/python" ] || "$python" -m venv --without-pip "$venv"
SSL_CERT_FILE=${SSL_CERT_FILE:-/etc/ssl/certs/ca-certificates.crt} \
    "$uv" pip install --quiet --python "$venv/bin/python" pip "${@:3}"
