"""The extension and the command, installed as a user would, outside the checkout."""

import re
from pathlib import Path

import pytest

from support import ROOT, php
from support.process import run_checked

CONNECT = """
    php -r 'echo (new PDO("rpool:"))->query("select 6 * 7")->fetchColumn(), PHP_EOL;'
"""


def test_deb_install_enables_extension_and_removal_disables_it(dist, run_as_root):
    [deb] = dist.glob("rpool_*.deb")
    lines = run_as_root(f"""
        dpkg --install {deb} >&2
        {CONNECT}
        php-fpm{php.SYSTEM.version} -m | grep rpool
        dpkg --remove rpool >&2
        php -r 'var_dump(extension_loaded("rpool"));' 2>&1
    """)
    assert lines == ["42", "rpool", "bool(false)"]


def test_systemd_unit_command_serves_web_server_user(dist, run_as_root):
    [deb] = dist.glob("rpool_*.deb")
    unit = (ROOT / "packaging/rpool-keeper.service").read_text()
    setting = dict(re.findall(r"^(\w+)=(.*)", unit, re.MULTILINE))
    lines = run_as_root(f"""
        dpkg --install {deb} >&2
        systemd-analyze verify rpool-keeper.service 2>&1 | grep rpool-keeper || true
        sed -i 's/^;rpool.keeper/rpool.keeper/' /etc/php/*/mods-available/rpool.ini
        install -d -o {setting["User"]} /run/{setting["RuntimeDirectory"]}
        user="setpriv --reuid {setting["User"]} --pdeathsig TERM" OPTIONS=
        $user {setting["ExecStart"]} >&2 &
        timeout 60 sh -c "until $user rpool top --json >&2; do sleep 0.05; done"
        $user {CONNECT.strip()}
        $user rpool top --json | grep -o '"borrows": [0-9]*'
    """)
    assert lines == ["42", '"borrows": 1']


def test_make_install_enables_extension_and_keeps_settings(dist, run_as_root):
    install = f"{ROOT}/ci/install.sh {dist}/rpool.so {dist}/rpool '' /usr/local >&2"
    lines = run_as_root(f"""
        {install}
        echo rpool.max_size=3 >>/etc/php/{php.SYSTEM.version}/mods-available/rpool.ini
        {install}
        {CONNECT}
        php -r 'echo ini_get("rpool.max_size"), PHP_EOL;'
        /usr/local/bin/rpool --version | cut -d' ' -f1
    """)
    assert lines == ["42", "3", "rpool"]


def fetch_through(binary, extension, database):
    script = 'echo (new PDO("rpool:"))->query("select 6 * 7")->fetchColumn();'
    return php.Php(binary, extension).run(script, env=database.get_environment()).stdout


def get_conda_prefix():
    return Path(run_checked(ROOT / "ci/conda.sh", "php85").stdout.strip())


@pytest.mark.artifacts
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("distribution", ["debian", "conda-forge"])
def test_phpize_builds_and_installs(distribution, checkout, build_environment, database, tmp_path):
    programs = (Path("/usr") if distribution == "debian" else get_conda_prefix()) / "bin"
    for command in [
        [programs / "phpize"],
        ["./configure", f"--with-php-config={programs}/php-config"],
        ["make"],
    ]:
        run_checked(*command, cwd=checkout / "php-ext", env=build_environment)
    # As under sudo, which has no Rust on its PATH.
    install = ["make", "install", f"INSTALL_ROOT={tmp_path}/root", "CARGO=false"]
    run_checked(*install, cwd=checkout / "php-ext", env=build_environment)

    directory = run_checked(programs / "php-config", "--extension-dir").stdout.strip()
    extension = Path(f"{tmp_path}/root{directory}/rpool.so")
    assert fetch_through(programs / "php", extension, database) == "42"


@pytest.mark.artifacts
@pytest.mark.timeout(1800)
def test_pecl_installs_source_package(dist, run_as_root, build_environment):
    [package] = dist.glob("rpool-*.tgz")
    lines = run_as_root(f"""
        export PROFILE=dev CARGO_TARGET_DIR={build_environment["CARGO_TARGET_DIR"]}
        pecl install --offline {package} >&2
        echo extension=rpool.so >>/etc/php/{php.SYSTEM.version}/cli/php.ini
        {CONNECT}
    """)
    assert lines == ["42"]


@pytest.mark.artifacts
@pytest.mark.timeout(1800)
def test_make_install_for_another_php_needs_no_debian_php_or_python(
    checkout, build_environment, database, tmp_path
):
    stubs, programs = tmp_path / "stubs", get_conda_prefix() / "bin"
    stubs.mkdir()
    for name, script in {
        "dpkg-query": f'echo "$3" >>{tmp_path}/required; echo installed',
        **dict.fromkeys(["python", "python3", "php", "php-config"], "exit 1"),
    }.items():
        (stubs / name).write_text(f"#!/bin/sh\n{script}\n")
        (stubs / name).chmod(0o755)
    env = build_environment | {"PATH": f"{stubs}:{build_environment['PATH']}"}
    variables = [f"PHP_CONFIG={programs}/php-config", f"DESTDIR={tmp_path}/root", "PROFILE=dev"]
    run_checked("make", "install", *variables, cwd=checkout, env=env)

    required = (tmp_path / "required").read_text()
    assert "libclang-dev" in required and not re.search("php|python", required)
    [extension] = tmp_path.glob("root/**/rpool.so")
    assert fetch_through(programs / "php", extension, database) == "42"
