"""Sharded models and pipelines, on a real local cluster.

python benchmarks/sharded.py [overhead recovery memory bubble] [--ray-python PYTHON]
"""

import argparse
import functools
import sys
from pathlib import Path
from statistics import median

import baselines
import elastic
import jax
from elastic import FOR_EVER, ROUNDS, new_cluster, peak, private_bytes, show, slot_bytes

PIPELINE = Path(__file__).parents[1] / "examples" / "pipeline"


class Job(elastic.Job):
    def __init__(self, cluster, workers, steps=FOR_EVER, program="fsdp:program", **params):
        self.cluster, self.client = cluster, cluster.client
        spec = {
            "program": program,
            "workdir": str(PIPELINE if program == "stages:program" else baselines.WORKLOADS),
            "steps": steps,
            "params": params,
            "resources": {"workers": workers},
        }
        self.id = self.client.submit(spec, ship=False)


def overhead(_):
    params, steps = {"batch_size": 120}, 50

    def step_s(times):
        return (times[-1] - times[9]) / (len(times) - 10)  # A mean, so that snapshots count.

    ours, plain = [], []
    with new_cluster(2) as cluster:
        for _ in range(ROUNDS):
            with Job(cluster, 2, steps, **params) as job:
                cluster.client.wait(job.id)
                ours.append(step_s(job.times(1)))
            plain.append(step_s(baselines.plain_steps("fsdp:plain", 2, steps, **params)))
    ours, plain = median(ours), median(plain)
    print(f"step: {ours:.3f} s; the plain loop {plain:.3f} s")
    print(f"  {ours / plain:.2f} times the plain loop (target: at most 1.05)")


def recovery(options):
    with new_cluster(2) as cluster, Job(cluster, 2) as job:
        job.steady()
        accounts = [job.disturb(job.kill_worker(turn)) for turn in range(ROUNDS)]
    ours = show("worker killed, 2 workers", accounts)
    if options.ray_python:
        ray = median(baselines.ray_recoveries("fsdp:plain", 2, ROUNDS, options.ray_python))
        print(f"Ray Train, worker killed: {ray:.2f} s, {ray / ours:.1f} times as long (target: 8)")


def memory(_):
    """A worker's own memory and its host's snapshots, through enough of those to fill all slots."""
    sys.path.insert(0, str(baselines.WORKLOADS))
    import fsdp

    def held(worker, executor):
        return private_bytes(worker) + slot_bytes(executor)

    params = {"width": 768, "layers": 4, "batch_size": 4}
    shapes = jax.eval_shape(fsdp.program(**params).init, jax.random.key(0))
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))
    peaks = {}
    for hosts in (1, 2, 4):
        with new_cluster(hosts) as cluster, Job(cluster, hosts, **params) as job:
            first = job.steady(steps=1).workers[0]
            executor = cluster.pids[first.host]
            slots = size if hosts == 1 else 2 * size / hosts  # Its part, and a copy of another.
            with peak(functools.partial(held, first.pid, executor)) as highest:
                elastic.wait_until(lambda e=executor, s=slots: slot_bytes(e) >= 2 * s, 300, 0.25)
                job.steady(steps=2)
            peaks[hosts], snapshots = highest[0], slot_bytes(executor)
        print(
            f"a state of {size / 1e6:.0f} MB on {hosts} hosts: {peaks[hosts] / 1e6:.0f} MB a host, "
            f"{snapshots / 1e6:.0f} of them snapshots; {peaks[hosts] / peaks[1]:.2f} times one host"
        )


def bubble(_, stages=3):
    with new_cluster(stages) as cluster:
        for partitions in (2, 8, 32):
            with Job(cluster, stages, 8, "stages:program", partitions=partitions) as job:
                cluster.client.wait(job.id)
                rows = [row["metrics"] for row in cluster.client.history(job.id)]
            slots, ideal = (
                max(row["bubble"] for row in rows),
                (stages - 1) / (partitions + stages - 1),
            )
            print(
                f"{stages} stages, {partitions} micro-batches: bubble {slots:.3f} in slots, "
                f"{slots / ideal:.2f} times the ideal (target: at most 1.2); "
                f"{median(row['bubble_time'] for row in rows):.2f} in time"
            )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (overhead, recovery, memory, bubble)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--ray-python", help="a Python that has Ray Train and this project")
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options)
