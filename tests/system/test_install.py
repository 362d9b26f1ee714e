"""Podyard as a user gets it: in an environment of its own, with no checkout and no cluster."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

import podyard
from support import write_files
from support.paths import PROGRAMS, ROOT

UV = shutil.which("uv", path=sysconfig.get_path("scripts")) or "uv"
JOB = "program = 'regression:program'\nsteps = 10\nresources.workers = 2\n"


def call(*command, **options):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTHON")}
    environment["UV_SYSTEM_CERTS"] = "1"
    done = subprocess.run(command, env=environment, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own, so that uncommitted changes count."""
    copy = tmp_path_factory.mktemp("repository")
    for name in ("podyard", "proto", "shared", "services"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    git = ("git", "-c", "user.name=Test", "-c", "user.email=test@localhost")
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        call(*git, *words, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """Both ways of installing use it in turn, so that JAX's bytecode is compiled once."""
    folder = tmp_path_factory.mktemp("environment")
    call(UV, "venv", "--python", sys.executable, folder)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_podyard_trains_with_no_cluster(source, repository, environment, tmp_path):
    if source == "wheel":
        call(UV, "build", "--wheel", "--out-dir", tmp_path / "dist", repository)
        package = next((tmp_path / "dist").glob("*.whl"))
    else:
        package = f"podyard @ git+{repository.as_uri()}"
    pinned = ("--constraint", ROOT / "requirements.lock", "--reinstall-package", "podyard")
    call(UV, "pip", "install", "--python", environment / "bin/python", *pinned, package)

    program = (PROGRAMS / "regression.py").read_text() + "\nprint(podyard.__file__)\n"
    job = write_files(tmp_path / "job", {"regression.py": program, "job.toml": JOB})
    done = call(environment / "bin/podyard", "run", "job.toml", cwd=job)
    assert "completed" in done
    assert f"] {environment}/lib/" in done
    checkpoint = done.rpartition("checkpoint: ")[2].strip()
    assert podyard.load(checkpoint)["params"]["hidden"].shape == (3, 8)
