"""Whether a stream's recovery takes longer once more of it has been read.

python benchmarks/streams.py [grain hugging-face]
"""

import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import Cluster, wait_until

BATCH, KILLS, ROWS_IN_A_FILE = 200, 5, 10_000
EARLY, LATE = 1_000, 100_000


def write_files(folder):
    rng = np.random.default_rng(0)
    for number in range(16):
        rows = rng.integers(256, size=(ROWS_IN_A_FILE, 32)).tolist()
        lines = (json.dumps({"tokens": row}) + "\n" for row in rows)
        (folder / f"part-{number:02d}.jsonl").write_text("".join(lines))


def recoveries(cluster, kind, folder):
    """For each point, the seconds from each kill to the first step of the next generation.

    From each point on, a hook holds the job to five steps a second, so the kills fall close to it.
    """
    params = {"kind": kind, "folder": str(folder), "points": [EARLY // BATCH, LATE // BATCH]}
    spec = {"program": "packed:program", "params": params, "resources": {"workers": 2}}
    spec |= {"workdir": Path(__file__).with_name("workloads"), "env": {"HF_HUB_OFFLINE": "1"}}
    client, found = cluster.client, []
    job = client.submit(spec, ship=False)

    def first_row_after(generation):
        return next((row for row in client.history(job) if row["generation"] > generation), None)

    for point in params["points"]:
        seconds, steps = [], []
        for _ in range(KILLS):
            least = max([point, *steps]) + 1
            status = cluster.until(job, lambda s, least=least: s.step > least, timeout=240)
            killed_at = time.time()
            os.kill(status.workers[1].pid, signal.SIGKILL)
            cluster.until(job, lambda s, old=status: s.generation > old.generation)
            row = wait_until(lambda old=status: first_row_after(old.generation), 120, interval=0.3)
            seconds.append(row["time"] - killed_at)
            steps.append(max(row["step"], client.status(job).step))
        found.append((median(seconds), status.step * BATCH))
    client.cancel(job)
    return found


if __name__ == "__main__":
    print(f"Kill to next step after {EARLY:,} and {LATE:,} samples (target: at most 1.5x)")
    with tempfile.TemporaryDirectory() as path, Cluster(Path(path, "c"), hosts=2) as cluster:
        write_files(Path(path))
        for kind in sys.argv[1:] or ["grain", "hugging-face"]:
            (early, first), (late, last) = recoveries(cluster, kind, path)
            print(f"  {kind:<13} {early:.2f} s, {late:.2f} s: {late / early:.2f}x", end=" ")
            print(f"(last kills at {first:,} and {last:,})", flush=True)
