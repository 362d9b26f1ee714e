"""Leaves a stopped local cluster with two paused jobs: one replicated, and one sharded.

    python pause_jobs.py FOLDER PROGRAMS

It is run with an earlier release of Podyard, and prints where that is, and then the jobs' ids.
"""

import json
import subprocess
import sys
import time

import podyard

folder, programs = sys.argv[1:]
command = sys.executable, "-P", "-m", "podyard"
up = "up", "--hosts", "2", "--devices-per-host", "1", "--dir", folder, "--detach", "--json"
print(podyard.__file__)
try:
    with podyard.Client(json.loads(subprocess.check_output([*command, *up]))["url"]) as client:
        for program, workers in (("toy:program", 1), ("heavy:program", 2)):
            spec = {"program": program, "workdir": programs, "steps": 10**6}
            job = client.submit(spec | {"resources": {"workers": workers}}, ship=False)
            while (status := client.status(job)).step < 3:
                assert status.ended_at is None, status.reason
                time.sleep(0.05)
            client.pause(job)
            while client.status(job).state != "paused":
                time.sleep(0.05)
            print(job)
finally:
    subprocess.run([*command, "down", "--dir", folder], check=True, capture_output=True)
