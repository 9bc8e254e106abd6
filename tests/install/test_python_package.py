"""The Python package, installed as a user would, outside the checkout."""

import email
import os
import re
import shutil
import sys
import tarfile
import zipfile

import pytest

from docs.examples import extract_examples, start_shop_database
from support import BUILD, ROOT
from support.process import run_checked
from support.tls import get_authority

PATH_WITHOUT_RUST = ":".join(
    directory for directory in os.get_exec_path() if not shutil.which("cargo", path=directory)
)


def get_output(*command, **options):
    return run_checked(*command, **options).stdout


class Virtualenv:
    def __init__(self, directory, python=sys.executable):
        get_output(python, "-m", "venv", "--without-pip", directory)
        self.directory = directory
        self.python = directory / "bin/python"

    def run_pip(self, *arguments, env=None):
        return get_output(sys.executable, "-m", "pip", "--python", self.python, *arguments, env=env)

    def install_wheel(self, wheel):
        self.run_pip("install", "--no-index", wheel, env={"PATH": PATH_WITHOUT_RUST})

    def list_libraries(self):
        [module] = self.directory.glob("lib/*/site-packages/rpool/*.so")
        return get_output("ldd", module)

    def assert_runs_readme_example(self, shop):
        assert re.fullmatch(r"rpool==\S+\n", self.run_pip("list", "--format=freeze"))
        assert "libpq" not in self.list_libraries()
        assert get_output(self.directory / "bin/rpool", "--version").startswith("rpool ")
        examples = extract_examples(ROOT / "README.md")
        example = next(each for each in examples if each.language == "python")
        env = shop.get_environment() | {"PATH": PATH_WITHOUT_RUST}
        root = str(get_authority().certificate)
        for tls in [{"PGSSLMODE": "disable"}, {"PGSSLMODE": "verify-full", "PGSSLROOTCERT": root}]:
            output = get_output(self.python, "-c", example.code, env=env | tls, cwd=self.directory)
            assert output == example.output


@pytest.fixture
def venv(tmp_path):
    return Virtualenv(tmp_path / "venv")


@pytest.fixture(scope="module")
def shop():
    with start_shop_database() as database:
        yield database


def test_wheel_runs_readme_example_without_rust(venv, wheel, shop):
    venv.install_wheel(wheel)
    venv.assert_runs_readme_example(shop)


def test_git_url_runs_readme_example(venv, shop):
    """Sharing the checkout's compiled dependencies saves minutes.

    The clone's artifacts must not be mistaken for the checkout's. A workspace wrapper gives the
    libraries other file names, and the module, whose name is fixed, is removed afterwards.
    """
    build = {
        "CARGO_TARGET_DIR": os.environ.get("CARGO_TARGET_DIR", str(ROOT / "target")),
        "RUSTC_WORKSPACE_WRAPPER": "/usr/bin/env",
        "MATURIN_PEP517_ARGS": "--profile dev",
    }
    try:
        venv.run_pip("install", f"git+file://{ROOT}", env=os.environ | build)
    finally:
        get_output("cargo", "clean", "--profile", "dev", "--package", "rpool-python", cwd=ROOT)
    venv.assert_runs_readme_example(shop)


@pytest.mark.artifacts
@pytest.mark.timeout(1800)
def test_sdist_runs_readme_example(venv, dist, build_environment, shop):
    # Without its cache, pip builds the sdist again although the name and version are the same.
    venv.run_pip("install", "--no-cache-dir", *dist.glob("rpool-*.tar.gz"), env=build_environment)
    venv.assert_runs_readme_example(shop)


@pytest.mark.artifacts
def test_each_wheel_is_manylinux_and_runs_on_its_cpython(dist, shop, tmp_path):
    wheels = list(dist.glob("rpool-*.whl"))
    assert wheels
    for wheel in wheels:
        report = " ".join(get_output(BUILD / "venv-dist/bin/auditwheel", "show", wheel).split())
        assert 'consistent with the following platform tag: "manylinux_2_17_' in report
        version = "3." + re.search(r"-cp3(\d+t?)-manylinux", wheel.name)[1]
        prefix = get_output(ROOT / "ci/conda.sh", f"python{version}").strip()
        venv = Virtualenv(tmp_path / version, f"{prefix}/bin/python")
        venv.install_wheel(wheel)
        assert "libssl" not in venv.list_libraries()
        venv.assert_runs_readme_example(shop)


@pytest.mark.artifacts
def test_wheel_and_sdist_have_a_description(wheel, dist):
    with zipfile.ZipFile(wheel) as archive:
        [name] = [name for name in archive.namelist() if name.endswith("/METADATA")]
        wheel_metadata = archive.read(name)
    [sdist] = dist.glob("rpool-*.tar.gz")
    with tarfile.open(sdist) as archive:
        sdist_metadata = archive.extractfile(sdist.name.replace(".tar.gz", "/PKG-INFO")).read()
    for metadata in map(email.message_from_bytes, [wheel_metadata, sdist_metadata]):
        assert metadata["Summary"] and metadata.get_payload().startswith("# rpool")


def test_sslrootcert_system_uses_the_hosts_trust_store(venv, wheel, run_as_root):
    venv.install_wheel(wheel)
    program = "import rpool; rpool.connect(sslrootcert='system').close(); print('verified')"
    connect = f'{venv.python} -c "{program}" 2>&1 | tail -1'
    untrusted, trusted = run_as_root(f"""
        unset SSL_CERT_FILE SSL_CERT_DIR PGSSLMODE
        {connect}
        cp {get_authority().certificate} /usr/local/share/ca-certificates/test.crt
        update-ca-certificates >&2
        {connect}
    """)
    assert "certificate verify failed" in untrusted
    assert trusted == "verified"
