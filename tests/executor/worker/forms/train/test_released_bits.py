"""A job that the first release began must go on as it would have there."""

import json
import os
import subprocess
import sys

import pytest

from support import optimized
from support.release import export_release
from support.solo import Solo

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """What the release's own runner makes of each optimizer, on one device."""
    folder = tmp_path_factory.mktemp("bits")
    env = os.environ | export_release(folder / "release")
    env["PYTHONPATH"] += os.pathsep + str(folder / "release" / "tests")
    command = [sys.executable, "-P", optimized.__file__, folder]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("optimizer", "devices"), [("momentum", 1), ("adamw", 3), ("lion", 1), ("clipped", 2)]
)
def test_training_gives_the_released_bits(released, tmp_path, optimizer, devices):
    solo = Solo(optimized.program(optimizer), tmp_path, steps=4, devices=devices).run()
    assert optimized.hashes(solo) == released[optimizer]
