"""A script with its own loop and Podyard's manager: recovery, steps redone, and a step's cost.

python benchmarks/own_loop.py [recovery overhead] [--ray-python .venv-ray/bin/python]
"""

import argparse
import json
import random
import re
import time
from statistics import median

import baselines
import elastic
from elastic import FOR_EVER, ROUNDS, new_cluster, wait_until

#: A step's time is the mean from step 51 to this one, which has three checkpoints in it.
TIMED_STEPS = 351


class Script(elastic.Job):
    def __init__(self, cluster, manager="podyard", steps=FOR_EVER):
        self.cluster, self.client = cluster, cluster.client
        spec = {
            "command": ["python", "script.py", manager, str(steps)],
            "workdir": str(baselines.WORKLOADS),
            "elastic": {"initial_workers": 2},
        }
        self.id = self.client.submit(spec, ship=False)

    def printed(self, pattern, generation):
        def found():
            lines = (
                line.text for line in self.client.logs(self.id) if line.generation == generation
            )
            return next(filter(None, (re.match(pattern, line) for line in lines)), None)

        return wait_until(found)[1]

    def redone(self, generation):
        """How many steps the generation before this one had finished beyond its start."""
        ends = (e for e in self.client.events(self.id) if e["type"] == "GenerationEnded")
        reached = next(end["step"] for end in ends if end["number"] == generation - 1)
        return reached - int(self.printed(r"began after (\d+)", generation))


def recovery(options):
    seconds, redone, chance = [], [], random.Random(0)
    with new_cluster(3) as cluster, Script(cluster) as job:
        job.steady(steps=150)
        for turn in range(2 * ROUNDS):
            time.sleep(chance.uniform(0, 3))  # So that kills fall anywhere between checkpoints.
            seconds.append(job.disturb(job.kill_worker(turn))["total"])
            redone.append(job.redone(turn + 2))
        resizes = [(job.resize(size)["total"], job.status().generation) for size in (3, 2)]
        after_resizes = [job.redone(generation) for _, generation in resizes]
    print(f"worker killed: {median(seconds):.2f} s; each {[round(s, 2) for s in seconds]}")
    print(f"steps redone: at most {max(redone)} (target: under 20); each {redone}")
    print(f"to 3 workers, and back to 2: {[round(took, 2) for took, _ in resizes]} s")
    print(f"steps redone by those: {after_resizes} (target: none)")
    if options.ray_python:
        ray = median(baselines.ray_recoveries("transformer:plain", 2, ROUNDS, options.ray_python))
        print(f"Ray Train: {ray:.2f} s, {ray / median(seconds):.1f} times as long (target: 7)")


def overhead(options):
    """The two managers take turns, since a machine's speed drifts."""
    step_s = {"orbax": [], "podyard": []}
    with new_cluster(2) as cluster:
        for turn in range(options.pairs):
            for manager in sorted(step_s, reverse=turn % 2 == 1):
                job = Script(cluster, manager, TIMED_STEPS)
                cluster.client.wait(job.id)
                times = json.loads(job.printed(r"times (.*)", 1))
                step_s[manager].append((times[-1] - times[1]) / (TIMED_STEPS - 51))
    for manager, each in step_s.items():
        print(f"{manager}: {[round(1000 * s, 1) for s in each]} ms a step")
    ratio = median(ours / plain for plain, ours in zip(*step_s.values(), strict=True))
    print(f"  {ratio:.3f} times Orbax's manager alone (target: at most 1.03)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["recovery", "overhead"])
    parser.add_argument("--ray-python", help="a Python that has Ray; see `make install-ray`")
    parser.add_argument("--pairs", type=int, default=3, help="of runs, for the overhead")
    arguments = parser.parse_args()
    for part in arguments.parts:
        {"recovery": recovery, "overhead": overhead}[part](arguments)
