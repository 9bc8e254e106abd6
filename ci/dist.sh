#!/usr/bin/env bash
# Packs what is in build/ into DIRECTORY (default dist/): rpool.so, rpool, the PECL package and
# the .deb.
source "$(dirname "$0")/common.sh"

dist=${1:-dist}
mkdir -p "$dist"
rm -f "$dist"/rpool-*.tgz "$dist"/rpool_*.deb
install --strip -m 644 build/php/rpool.so "$dist"
install --strip build/rpool "$dist"
version=$("$dist/rpool" --version | cut -d' ' -f2)
ci/pecl.sh "$dist" "$version"

if [ "$PHP_CONFIG" != /usr/bin/php-config ] || ! command -v dpkg-deb >/dev/null; then
    echo "No .deb: that is for Debian's or Ubuntu's own PHP"
    exit
fi

temp_directory=$(mktemp -d)
trap 'rm -rf "$temp_directory"' EXIT
root=$temp_directory/root
umask 022
ci/install.sh "$dist/rpool.so" "$dist/rpool" "$root" /usr
install -Dm 644 -t "$root/usr/share/doc/rpool" LICENSE-* packaging/grafana-dashboard.json php-ext/rpool.stub.php

php=$(get_php_version)
mkdir "$temp_directory/debian" "$root/DEBIAN"
touch "$temp_directory/debian/control"
libraries=$(cd "$temp_directory" && dpkg-shlibdeps --warnings=0 -O root/usr/bin/rpool root/usr/lib/php/*/rpool.so)
for file in packaging/debian/*; do
    sed -e "s/@VERSION@/$version/" \
        -e "s/@ARCHITECTURE@/$(dpkg --print-architecture)/" \
        -e "s/@PHP@/$php/" -e "s/@PHP_API@/$("$PHP_CONFIG" --phpapi)/" \
        -e "s/@LIBRARIES@/${libraries#shlibs:Depends=}/" "$file" >"$root/DEBIAN/${file##*/}"
done
chmod +x "$root"/DEBIAN/p*
echo "/etc/php/$php/mods-available/rpool.ini" >"$root/DEBIAN/conffiles"
dpkg-deb --root-owner-group -Zgzip --build "$root" "$dist" >/dev/null
ls -1 "$dist"
