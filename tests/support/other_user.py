"""Running this checkout as an OS user who cannot read our home."""

import os
import site
import subprocess
import sys

import pytest

from support.paths import ROOT

SOURCES = [ROOT, ROOT / "proto", ROOT / "shared", ROOT / "services", *site.getsitepackages()]
ENVIRONMENT = {"PYTHONPATH": os.pathsep.join(map(str, SOURCES)), "PYTHONDONTWRITEBYTECODE": "1"}


def python_for(user):
    """Ours, unless it lies in a private home; else the system's, with our packages."""
    for python in (sys.executable, f"/usr/bin/python3.{sys.version_info.minor}"):
        check = [python, "-c", "import podyard_executor, msgspec"]
        try:
            subprocess.run(check, user=user, env=ENVIRONMENT, cwd="/", check=True)
        except (OSError, subprocess.CalledProcessError):
            continue
        return python
    pytest.skip(f"{user} can run no Python that finds this checkout")
