import json
import subprocess
import sys

import pytest

from support.paths import ROOT

CHAOS = ROOT / "benchmarks/chaos.py"
NO_NAMESPACES = 77


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_short_chaos_run_ends_every_job_once_with_the_right_bits():
    command = [sys.executable, CHAOS, "--faults", "30", "--pause", "1", "--steps", "60"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode == NO_NAMESPACES:
        pytest.skip(done.stderr.strip())
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert report["wrong"] == []
    assert {name.split()[0] for name in report["faults"]} == {"SIGKILL", "SIGSTOP", "partition"}
