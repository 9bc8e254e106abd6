#!/usr/bin/env bash
# Unpacks PHP's source from the distribution's source package, and prints its directory.
# With no arguments that is the installed PHP; `8.4 trixie` takes one from another Debian release.
source "$(dirname "$0")/common.sh"

version=${1:-$(/usr/bin/php -n -r 'echo PHP_MAJOR_VERSION, ".", PHP_MINOR_VERSION;')}
exec ci/debian-source.sh "php$version" "${2:-}"
