#!/usr/bin/env bash
# usage: pecl.sh DIRECTORY VERSION
# Packs the extension's source for `pecl install`, with packaging/package.xml as its manifest.
source "$(dirname "$0")/common.sh"

dist=$1 version=$2
manifest=build/package.xml

# Cargo reads every member of the workspace, though it builds only two.
mapfile -t files < <(find Cargo.{toml,lock} LICENSE-* bench/wire cli core fuzz python/{Cargo.toml,src} \
    php-ext/{Cargo.toml,Makefile.frag,build.rs,config.m4,src} -type f | sort)
printf '   <file name="%s" role="src"/>\n' "${files[@]}" |
    sed -e "s/@VERSION@/$version/" -e "s/@DATE@/$(date --utc +%F)/" \
        -e '/@FILES@/{r /dev/stdin' -e 'd}' packaging/package.xml >$manifest
tar --create --gzip --owner=0 --group=0 --file "$dist/rpool-$version.tgz" \
    --transform "s|^|rpool-$version/|;s|.*/$manifest|package.xml|" $manifest "${files[@]}"
