#!/usr/bin/env bash
# Installs what Debian lacks from conda-forge, and prints its prefix: `php85`, `pg18`, or a
# CPython such as `python3.10` or `python3.14t`.
source "$(dirname "$0")/common.sh"

prefix=$CACHE/$1
case $1 in
php85) packages=(php=8.5) ;;
python*t) packages=("python=${1//[a-z]/}" python-freethreading) ;;
python*) packages=("python=${1#python}") ;;
pg18)
    packages=(postgresql=18 pgvector)
    # Root runs servers as nobody, who cannot read root's home.
    [ "$(id -u)" != 0 ] || prefix=/var/cache/rpool/$1
    ;;
esac

if ! compgen -G "$prefix/conda-meta/${packages[0]/=/-}*.json" >/dev/null; then
    if ! command -v micromamba >/dev/null; then
        echo "$1 comes from conda-forge: install micromamba, and run this again" >&2
        exit 1
    fi
    micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge "${packages[@]}" >&2
fi
echo "$prefix"
