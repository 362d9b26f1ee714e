"""The code of the first release, from this repository's history."""

import os
import subprocess
import tarfile

import pytest

from support.paths import PROGRAMS

RELEASE = "1eb94f1"


def export_release(folder):
    """Write it to a new folder, and return the variables with which Python runs it."""
    archive = folder.with_suffix(".tar")
    export = ["git", "-C", PROGRAMS.parents[1], "archive", "-o", archive, RELEASE]
    if subprocess.run(export, capture_output=True).returncode:
        pytest.skip("this checkout lacks the released commit")
    with tarfile.open(archive) as files:
        files.extractall(folder, filter="data")
    roots = (str(folder / root) for root in (".", "proto", "shared", "services"))
    return {"PYTHONPATH": os.pathsep.join(roots)}
