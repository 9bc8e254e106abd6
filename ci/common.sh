# Sourced by the other scripts, which run from the repository's root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/rpool
PROFILE=${PROFILE:-dev}
PHP_CONFIG=${PHP_CONFIG:-$(command -v php-config || echo /usr/bin/php-config)}
# shellcheck disable=SC2034
PYTEST_OPTIONS=(-q -rfEs --numprocesses "${JOBS:-3}" --dist loadfile --no-loadscope-reorder)
mkdir -p "$CACHE" build

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

get_php_version() {
    "$PHP_CONFIG" --version | cut -d. -f1,2
}
