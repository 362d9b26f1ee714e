"""A script brings its own Orbax, so the manager's contract is also tried with an older one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.paths import ROOT


@pytest.mark.slow
def test_the_manager_keeps_its_contract_on_the_oldest_orbax_that_podyard_allows(tmp_path):
    (oldest,) = re.findall(r'"orbax-checkpoint>=(.*)"', (ROOT / "pyproject.toml").read_text())
    install = [sys.executable, "-m", "uv", "pip", "install", "--no-deps", "--target", tmp_path]
    environment = os.environ | {"UV_SYSTEM_CERTS": "1", "PYTHONPATH": str(tmp_path)}
    subprocess.run([*install, f"orbax-checkpoint=={oldest}"], env=environment, check=True)

    def python(*words):
        done = subprocess.run(
            [sys.executable, *words], env=environment, cwd=ROOT, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    assert str(tmp_path) in python("-c", "import orbax.checkpoint as ocp; print(ocp.__file__)")
    python("-m", "pytest", "-q", "-m", "not slow", Path(__file__).with_name("test_manager.py"))
