"""Recovery, resizing and what they cost, on a real local cluster.

python benchmarks/elastic.py [recovery overhead kills state spot] [--traces FOLDER]
"""

import argparse
import contextlib
import csv
import itertools
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from statistics import median

import baselines
import jax
import numpy as np
import psutil

import podyard

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import PODYARD, Cluster, wait_until

ROUNDS = 5
FOR_EVER = 10**8
#: Steps before a job is disturbed, in which it also compiles for the sizes next to its own.
SETTLE = 30


@contextlib.contextmanager
def new_cluster(hosts):
    config = "quarantine_after = 100"  # The hosts are not to blame for these kills.
    with (
        tempfile.TemporaryDirectory() as path,
        Cluster(Path(path), hosts=hosts, config=config) as cluster,
    ):
        yield cluster


class Job:
    def __init__(self, cluster, workers, steps=FOR_EVER, **params):
        self.cluster, self.client = cluster, cluster.client
        spec = {
            "program": "transformer:program",
            "workdir": str(baselines.WORKLOADS),
            "steps": steps,
            "params": params,
            "elastic": {"initial_workers": workers},
        }
        self.id = self.client.submit(spec, ship=False)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cluster.cancel_all()

    def status(self):
        return self.client.status(self.id)

    def steady(self, after=0, steps=6):
        """Wait, without taking much of the CPU, until a later generation has taken some steps."""

        def when(condition):
            return wait_until(lambda: condition(s := self.status()) and s, 300, interval=0.25)

        first = when(lambda s: s.generation > after and {w.state for w in s.workers} == {"active"})
        return when(lambda status: status.step >= first.step + steps)

    def times(self, generation):
        """When a generation finished each of its steps."""

        def stored():
            rows = self.client.history(self.id)
            return [row["time"] for row in rows if row["generation"] == generation]

        return wait_until(stored)

    def disturb(self, act, steps=6):
        """Seconds from `act` to the next generation's first finished step, and where they went."""
        before = self.status()
        began = time.time()
        act(before)
        after = self.steady(before.generation, steps)
        assert after.generation == before.generation + 1, "more than one restart"
        return self.account(after.generation, began)

    def resize(self, workers):
        """The same, from the last step at the old size."""
        before = self.status().generation
        self.client.scale(self.id, workers)
        self.steady(before)
        return self.account(before + 1, self.times(before)[-1])

    def account(self, generation, began):
        parts = {"total": self.times(generation)[0] - began}
        for line in self.client.logs(self.id):
            if line.generation == generation and line.rank == 0 and "first step" in line.text:
                parts |= {k: float(v) for k, v in re.findall(r"(\w[\w ]*) ([\d.]+) s", line.text)}
        return parts | {"notice and fork": 2 * parts["total"] - sum(parts.values())}

    def kill_worker(self, turn):
        return lambda status: os.kill(status.workers[turn % len(status.workers)].pid, 9)


def show(name, accounts):
    parts = {key: median(account[key] for account in accounts) for key in accounts[0]}
    total = parts.pop("total")
    detail = ", ".join(f"{key} {value:.2f}" for key, value in parts.items())
    print(f"{name}: {total:.2f} s ({detail})")
    return total


def recovery(options):
    """Each change of size gets a new job, which has never run at the size that it goes to."""
    killed, lost, grown, shrunk = [], [], [], []
    with new_cluster(3) as cluster:
        for turn in range(ROUNDS):
            with Job(cluster, 2) as job:
                job.steady(steps=SETTLE)
                killed.append(job.disturb(job.kill_worker(turn)))
                grown.append(job.resize(3))
            with Job(cluster, 3) as job:
                job.steady(steps=SETTLE)
                shrunk.append(job.resize(2))
            with Job(cluster, 3) as job:
                host = job.steady(steps=SETTLE).workers[turn % 3].host
                lost.append(job.disturb(lambda _, host=host: cluster.kill_host(host)))
            cluster.up()
    base = show("worker killed, 2 workers", killed)
    for name, accounts in {
        "host killed, 3 to 2 workers": lost,
        "resize, 2 to 3 workers": grown,
        "resize, 3 to 2 workers": shrunk,
    }.items():
        print(f"  {show(name, accounts) / base:.2f} times that recovery (target: at most 1.5)")
    if options.ray_python:
        ray = median(baselines.ray_recoveries("transformer:plain", 2, ROUNDS, options.ray_python))
        print(f"Ray Train, worker killed: {ray:.2f} s, {ray / base:.1f} times as long (target: 20)")


def overhead(_):
    params, warm_up, window = {"batch_size": 240}, 8, 16
    steps = warm_up + ROUNDS * window + 1

    def step_s(times):
        """The median of some windows' means, so that snapshots count."""
        edges = times[warm_up::window]
        return median((b - a) / window for a, b in itertools.pairwise(edges))

    with new_cluster(2) as cluster, Job(cluster, 2, steps, **params) as job:
        cluster.client.wait(job.id)
        ours = step_s(job.times(1))
    micro, whole = (
        step_s(baselines.plain_steps("transformer:plain", 2, steps, whole_batch=whole, **params))
        for whole in (False, True)
    )
    print(f"step: {ours:.3f} s; the plain loop {micro:.3f} s, with a whole batch {whole:.3f} s")
    print(f"  {ours / micro:.2f} times the plain loop (target: 1.10), {ours / whole:.2f} whole")


def kills(_):
    """Calm and disturbed half minutes take turns, since a machine's speed drifts."""

    def steps_per_s(act):
        before, began = job.status(), time.time()
        act(before)
        time.sleep(30)
        return (job.status().step - before.step) / (time.time() - began)

    calm, disturbed = [], []
    with new_cluster(2) as cluster, Job(cluster, 2) as job:
        job.steady()
        for turn in range(ROUNDS):
            calm.append(steps_per_s(lambda _: None))
            disturbed.append(steps_per_s(job.kill_worker(turn)))
    print(f"a kill every 30 s: {median(disturbed):.1f} useful steps/s against {median(calm):.1f}")
    print(f"  {median(disturbed) / median(calm):.1%} (target: at least 90%)")


@contextlib.contextmanager
def peak(measure):
    """Samples a number in the background; the list holds its highest value."""
    highest, done = [0], threading.Event()

    def sample():
        while not done.wait(0.1):
            with contextlib.suppress(psutil.Error, OSError):
                highest[0] = max(highest[0], measure())

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield highest
    finally:
        done.set()
        thread.join()


def private_bytes(pid):
    memory = psutil.Process(pid).memory_info()
    return memory.rss - memory.shared


def slot_bytes(executor):
    links = Path(f"/proc/{executor}/fd").iterdir()
    return sum(fd.stat().st_blocks * 512 for fd in links if "snapshot" in os.readlink(fd))


def state(_):
    sys.path.insert(0, str(baselines.WORKLOADS))
    import transformer

    rows = []
    for width in (128, 416, 1312):
        params = {"width": width, "batch_size": 4, "partitions": 2}
        shapes = jax.eval_shape(transformer.program(**params).init, jax.random.key(0))
        size = 3 * sum(leaf.size * 4 for leaf in jax.tree.leaves(shapes))  # With Adam's moments.
        with new_cluster(2) as cluster, Job(cluster, 2, **params) as job:
            job.steady(steps=2)
            accounts = [job.disturb(job.kill_worker(turn), steps=2) for turn in range(ROUNDS)]
            status = job.status()
            pid, executor = status.workers[0].pid, cluster.pids[status.workers[0].host]
            with peak(lambda pid=pid: private_bytes(pid)) as worker:
                job.steady(steps=3)
            job.client.pause(job.id)  # It leaves a second snapshot.
            with peak(lambda executor=executor: slot_bytes(executor)) as slots:
                cluster.until(job.id, lambda status: status.state == "paused")
            times = job.times(status.generation)
        source, copies = np.ones(size, np.uint8), []
        for _ in range(ROUNDS):
            began = time.perf_counter()
            source.copy()
            copies.append(time.perf_counter() - began)
        total = show(f"state of {size / 1e6:.0f} MB", accounts)
        step_s = median(b - a for a, b in itertools.pairwise(times))
        print(f"  a usual step takes {step_s:.2f} s, and copying the state {median(copies):.3f} s")
        rows.append((size, total, median(copies), worker[0], slots[0]))
    for before, after in itertools.pairwise(rows):
        growth = [b / a for a, b in zip(before, after, strict=True)]
        print(
            f"state {growth[0]:.0f} times larger: recovery {growth[1]:.1f} times, "
            f"copying {growth[2]:.1f} times"
        )

    @contextlib.contextmanager
    def watch(pids):
        with peak(lambda: private_bytes(pids[0])) as highest:
            yield
        print(f"  the plain loop's process, likewise: {(highest[0] - rows[0][3]) / size:.2f}")

    print(f"memory of one host at {size / 1e6:.0f} MB, in units of the state:")
    print(
        f"  snapshots {rows[-1][4] / size:.2f}; with the live state "
        f"that makes {1 + rows[-1][4] / size:.2f} copies (target: 3)"
    )
    print(
        f"  the worker, with the live state, gradients and XLA's buffers: "
        f"{(rows[-1][3] - rows[0][3]) / size:.2f}"
    )
    baselines.plain_steps("transformer:plain", 2, 4, watch, **params)


def spot(options, hosts=4, seconds=120, steps=1600):
    with (options.traces / "spot_bamboo_p3.csv").open() as file:
        up = {int(row["time_s"]): int(row["nodes_up"]) for row in csv.DictReader(file)}
    scaled = [(at / max(up) * seconds, round(n / max(up.values()) * hosts)) for at, n in up.items()]
    changes = [next(same) for _, same in itertools.groupby(scaled, key=lambda change: change[1])]
    executors, names = [], (f"spot-{number}" for number in itertools.count())

    def provide(count):
        """The trace never goes below one host, which is the cluster's own."""
        while len(executors) > count - 1:
            oldest = executors.pop(0)
            oldest.send_signal(signal.SIGKILL)
            oldest.wait()
        while len(executors) < count - 1:
            name = next(names)
            command = [
                "executor",
                "--name",
                name,
                "--dir",
                cluster.folder.path / name,
                "--devices",
                "1",
            ]
            environment = os.environ | {"PODYARD_URL": cluster.url}
            executors.append(
                subprocess.Popen([*PODYARD, *command], env=environment, stderr=subprocess.DEVNULL)
            )

    with new_cluster(1) as cluster:
        try:
            provide(changes[0][1])
            job = Job(cluster, hosts, steps)
            job.steady(steps=1)
            began, applied = time.time(), 0
            for at, count in changes[1:]:
                time.sleep(max(0, began + at - time.time()))
                if job.status().ended_at is None:
                    provide(count)
                    applied += 1
            disturbed = cluster.client.wait(job.id)
        finally:
            provide(1)
        rows = cluster.client.history(job.id)
        calm = cluster.client.wait(Job(cluster, 1, steps).id)
        trees = [jax.tree.leaves(podyard.load(s.checkpoint)) for s in (disturbed, calm)]
    same = all(a.tobytes() == b.tobytes() for a, b in zip(*trees, strict=True))
    generations = [
        [row["time"] for row in group]
        for _, group in itertools.groupby(rows, lambda row: row["generation"])
    ]
    stepping_s = sum(times[-1] - times[0] for times in generations)
    wall_s = rows[-1]["time"] - rows[0]["time"]
    print(
        f"spot trace: {applied} of {len(changes) - 1} changes, "
        f"{disturbed.generation} generations in {wall_s:.0f} s"
    )
    print(f"  the same bits as one undisturbed worker: {same}; goodput {stepping_s / wall_s:.1%}")
    assert same


if __name__ == "__main__":
    parts = {part.__name__: part for part in (recovery, overhead, kills, state, spot)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--traces", type=Path, help="the folder with spot_bamboo_p3.csv")
    parser.add_argument("--ray-python", help="a Python that has Ray Train and this project")
    options = parser.parse_args()
    if "spot" in options.parts and options.traces is None:
        parser.error("the spot part needs --traces")
    for name in options.parts:
        parts[name](options)
