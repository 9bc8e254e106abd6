#!/usr/bin/env bash
# Unpacks the upstream source of a Debian source package, and prints its directory.
# Usage: debian-source.sh PACKAGE [RELEASE]. The default release is that of the installed PHP.
source "$(dirname "$0")/common.sh"

package=$1
directory=$CACHE/${package/#php/php-}-source

if [ ! -d "$directory" ]; then
    installed=$(/usr/bin/php -n -r 'echo PHP_MAJOR_VERSION, ".", PHP_MINOR_VERSION;')
    temp_directory=$(mktemp -d "$directory.XXXXXX")
    trap 'rm -rf "$temp_directory"' EXIT
    mkdir -p "$temp_directory/lists/partial" "$temp_directory/source"
    # A private list, so that the machine's own needs no deb-src line.
    apt-cache madison "php$installed-cli" | awk -v other="${2:-}" '
        { split($6, fields, "/"); line = "deb-src " $5 " " (other ? other : fields[1]) " " fields[2] }
        !other { print line; exit }
        END { if (other) print line }' >"$temp_directory/sources.list"
    apt=(apt-get -qq -o "Dir::Etc::SourceList=$temp_directory/sources.list" -o Dir::Etc::SourceParts=-
        -o "Dir::State::Lists=$temp_directory/lists" -o Dir::Cache=/dev/null -o "APT::Sandbox::User=$(id -un)"
        -o Dir::Cache::pkgcache= -o Dir::Cache::srcpkgcache=)
    (cd "$temp_directory" && "${apt[@]}" update && "${apt[@]}" source --download-only "$package") >&2
    tar --extract --file "$temp_directory"/*.orig.tar.?z --directory "$temp_directory/source" --strip-components 1
    mv --no-target-directory "$temp_directory/source" "$directory" || [ -d "$directory" ]
fi
echo "$directory"
