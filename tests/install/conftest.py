import os
import shutil
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

from support import ROOT
from support.process import run_checked


@pytest.fixture(scope="session")
def dist(request, tmp_path_factory):
    """The artifacts of `make dist`, or else quick ones, with a wheel for this machine only."""
    if request.config.option.artifacts:
        return Path(request.config.option.artifacts).resolve()
    directory = tmp_path_factory.mktemp("dist")
    run_checked(ROOT / "ci/dist.sh", directory)
    maturin = [Path(sys.executable).with_name("maturin"), "build", "--out", directory]
    options = ["--profile", os.environ.get("PROFILE", "dev"), "--interpreter", sys.executable]
    run_checked(*maturin, *options, "--auditwheel", "skip", "--compatibility", "linux", cwd=ROOT)
    return directory


@pytest.fixture(scope="session")
def wheel(dist):
    """The wheel for this interpreter."""
    [wheel] = dist.glob(f"rpool-*-cp3{sys.version_info.minor}-*.whl")
    return wheel


@pytest.fixture
def checkout(tmp_path):
    """A copy of the files that git tracks."""
    directory = tmp_path / "checkout"
    for name in run_checked("git", "ls-files", cwd=ROOT).stdout.splitlines():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, directory / name)
    return directory


@pytest.fixture
def build_environment():
    """For builds from source: unoptimized, and sharing their compiled dependencies."""
    target = ROOT / "target/install"
    # An archive's files are old, so Cargo would reuse what it built from another copy.
    run_checked("cargo", "clean", "--workspace", "--target-dir", target, cwd=ROOT)
    return os.environ | {
        "CARGO_TARGET_DIR": str(target),
        "MATURIN_PEP517_ARGS": "--profile dev",
        "PROFILE": "dev",
    }


@pytest.fixture
def run_as_root(tmp_path_factory, database):
    """Runs a script on the real system, but with its changes in overlays that only it sees."""
    if os.geteuid() or subprocess.call(["unshare", "--mount", "true"]):
        pytest.skip("needs root, and a mount namespace")
    scratch = tmp_path_factory.mktemp("overlay")
    overlays = f"""
        mount -t tmpfs scratch {scratch}
        mount -t tmpfs scratch /run
        for top in etc usr var; do
            dir={scratch}/$top
            mkdir -p $dir/upper $dir/work
            mount -t overlay overlay -o lowerdir=/$top,upperdir=$dir/upper,workdir=$dir/work /$top
        done
        printf '#!/bin/sh\\nexit 101\\n' | install /dev/stdin /usr/sbin/policy-rc.d
    """

    def run_as_root(script):
        command = ["unshare", "--mount", "bash", "-euc", dedent(overlays) + script]
        return run_checked(
            *command, env=os.environ | database.get_environment()
        ).stdout.splitlines()

    return run_as_root
