"""How soon a job starts whose `uv.lock` its hosts have met before. It needs a package index."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import uv

from podyard import Client
from podyard.local.cluster import LocalCluster

PROJECT = """
[project]
name = "study"
version = "1"
requires-python = "=={}.{}.*"
dependencies = ["jax", "flax"]
""".format(*sys.version_info)
#: The job's clock is this machine's, so it can say when it started.
CLOCK = ["python", "-c", "import time; print(time.time())"]
TARGET_S = 1.0


def time_to_start(client, workdir, workers, *, project):
    """Seconds from `submit` to the first line of the last worker to start."""
    (workdir / "main.py").write_text(f"EDITED = {time.time()}")  # New code is shipped each time.
    spec = {"command": CLOCK, "workdir": workdir, "resources": {"workers": workers}}
    submitted = time.time()
    status = client.wait(client.submit(spec | {"project": project}), timeout=600)
    assert status.state == "completed", status.reason
    lines = (line.text for line in client.logs(status.job_id) if line.stream == "stdout")
    return max(map(float, lines)) - submitted


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=10)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        workdir, cluster = Path(folder, "job"), LocalCluster(Path(folder, "cluster"))
        workdir.mkdir()
        (workdir / "pyproject.toml").write_text(PROJECT)
        subprocess.run([uv.find_uv_bin(), "lock", "--quiet"], cwd=workdir, check=True)
        try:
            with Client(cluster.up(hosts=options.hosts).url) as client:
                first, *later = (
                    time_to_start(client, workdir, options.hosts, project=True)
                    for _ in range(1 + options.jobs)
                )
                plain = [
                    time_to_start(client, workdir, options.hosts, project=False) for _ in later
                ]
        finally:
            cluster.down(grace=0)

    print(f"The first job with the lock: {first:.2g} s")
    print(f"A job with no project: {statistics.median(plain):.2g} s")
    print(
        f"The second job with the lock: {later[0]:.2g} s; median of {len(later)} "
        f"{statistics.median(later):.2g} s, worst {max(later):.2g} s; "
        f"under {TARGET_S:g} s is {'met' if max(later) < TARGET_S else 'missed'}"
    )


if __name__ == "__main__":
    main()
