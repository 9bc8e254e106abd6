#!/usr/bin/env bash
# Builds the named parts into build/: php, php84, php85, python, cli, bench.
# PROFILE is dev or release.
source "$(dirname "$0")/common.sh"

target=${CARGO_TARGET_DIR:-target}

# Builds a package, and copies its artifact. `install` replaces the file rather than writing into
# it, which would crash a process that has it mapped.
build() {
    local package=$1 artifact=$2 destination=$3
    cargo build --profile "$PROFILE" --target-dir "$target" --package "$package" "${@:4}"
    install -D --compare "$target/${PROFILE/#dev/debug}/$artifact" "$destination"
}

for part in "$@"; do
    case $part in
    php)
        [ "$PHP_CONFIG" != /usr/bin/php-config ] || ci/packages.sh php
        PHP=$("$PHP_CONFIG" --php-binary) PHP_CONFIG=$PHP_CONFIG \
            build rpool-php librpool_php.so build/php/rpool.so
        ;;
    php84 | php85)
        # PHP's structs differ between versions, so each gets its own target directory.
        if [ "$part" = php84 ]; then bin=$(ci/php84-zts.sh)/bin; else bin=$(ci/conda.sh php85)/bin; fi
        PHP=$bin/php PHP_CONFIG=$bin/php-config target=$target/$part \
            build rpool-php librpool_php.so "build/$part/rpool.so"
        ;;
    python)
        VIRTUAL_ENV=$PWD/build/venv build/venv/bin/maturin develop --quiet --profile "$PROFILE"
        # As pip would on installing it, even where PYTHONDONTWRITEBYTECODE is set.
        build/venv/bin/python -m compileall -q python/rpool
        ;;
    cli) build rpool-cli rpool build/rpool ;;
    # With the command selected too, the dependencies have its features and are already built.
    bench) build rpool-bench rpool-bench build/rpool-bench --package rpool-cli --bin rpool-bench ;;
    *) echo "unknown part: $part" >&2 && exit 2 ;;
    esac
done
