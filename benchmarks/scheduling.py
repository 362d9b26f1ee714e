"""The scheduler on public job traces, and on a very long queue.

    python benchmarks/scheduling.py --traces FOLDER [--unseen FOLDER] [--only PART...]

The folder's README.md has the table of reference results, which also names each trace and the
size of its pool. All parts together take about 10 minutes.
"""

import argparse
import csv
import gc
import math
import random
import re
import time
from pathlib import Path

from podyard.simulator import Pool, read_trace, simulate
from podyard.simulator.trace_job import TraceJob
from podyard_layout.core import LayoutCore
from podyard_layout.emulation import emulate, round_up
from podyard_proto import layout, membership
from podyard_proto.inventory import HostInfo
from podyard_proto.job import JobSpec, Resources
from podyard_proto.job_verbs import Submit
from podyard_scheduler.core import Scheduler
from podyard_shared.settings.cluster import ClusterSettings
from podyard_shared.shell.core import Command, Configured

POLICIES = {
    "fifo": ClusterSettings(backfill=False),
    "sjf": ClusterSettings(strategy="sjf", backfill=False),
    "easy": ClusterSettings(),
}
FIGURES = ("jobs", "mean_wait_s", "p95_wait_s", "mean_jct_s", "makespan_s", "utilization")
ROW = re.compile(r"\| (\S+\.csv) \| (\d+) \| (fifo|sjf|easy) \|(.*)\|")


def read_reference(folder):
    """The figures as printed, by trace and pool size, and then by policy."""
    table = {}
    for name, devices, policy, cells in ROW.findall((folder / "README.md").read_text()):
        table.setdefault((name, int(devices)), {})[policy] = cells.replace("|", " ").split()
    return table


def unseen_traces(folder):
    """ElasticFlow's raw ITP clusters of 1,000 jobs or more, but for the one among the traces.

    Each comes with its name and a pool, in hosts of 8 devices, that it loads to 85%.
    """
    for path in sorted(folder.glob("cluster*.csv")):
        with path.open() as file:
            rows = [
                [int(row[column]) for column in ("submission_time", "duration", "num_gpu")]
                for row in csv.DictReader(file)
            ]
        rows = sorted((row for row in rows if row[1] and row[2]), key=lambda row: row[0])
        if len(rows) >= 1000 and path.stem != "cluster04":
            jobs = [TraceJob(str(n), t - rows[0][0], *rest) for n, (t, *rest) in enumerate(rows)]
            load = sum(job.devices * job.runtime_s for job in jobs) / jobs[-1].submit_s
            devices = max(load / 0.85, *(job.devices for job in jobs))
            yield path.stem, jobs, 8 * math.ceil(devices / 8)


def like_jobs(seed=2):
    """Made-up traces whose jobs all run about as long, which is the worst case for least_served."""
    for sigma, sizes, load in (
        (0.2, (8,), 0.85),
        (0.2, (1, 2, 4, 8, 16), 0.8),
        (0.5, (4, 32, 48), 0.6),
    ):
        dice, now, jobs = random.Random(seed), 0, []
        drawn = [(round(dice.lognormvariate(8, sigma)), dice.choice(sizes)) for _ in range(2000)]
        gap = sum(seconds * size for seconds, size in drawn) / len(drawn) / (64 * load)
        for number, (seconds, size) in enumerate(drawn):
            now += round(dice.expovariate(1 / gap))
            jobs.append(TraceJob(str(number), now, seconds, size))
        yield f"like jobs of {sizes} devices", jobs, 64


def timed(jobs, devices, settings, **options):
    began = time.process_time()
    result = simulate(jobs, Pool(devices), settings, **options)
    return result, f"{time.process_time() - began:.1f} s of CPU"


def reference(jobs, devices, expected):
    for policy, settings in POLICIES.items():
        result, took = timed(jobs, devices, settings)
        summary = result.summary()
        found = [
            f"{summary[figure]:.{len(cell.partition('.')[2])}f}"
            for figure, cell in zip(FIGURES, expected[policy], strict=True)
        ]
        verdict = "equal" if found == expected[policy] else f"{found}, not {expected[policy]}"
        yield f"{policy}: {verdict}; {took}"


def least_served(jobs, devices, expected):
    settings = ClusterSettings(strategy="least_served")
    result, took = timed(jobs, devices, settings, runtimes_known=False, restart_cost=60)
    summary = result.summary()
    if expected:
        easy = float(expected["easy"][1])
    else:
        easy = simulate(jobs, Pool(devices), POLICIES["easy"]).summary()["mean_wait_s"]
    if not easy:
        yield f"mean delay {summary['mean_delay_s']:.0f} s; under EASY no job waits"
        return
    yield (
        f"mean delay {summary['mean_delay_s']:.0f} s, {summary['mean_delay_s'] / easy:.2f} times "
        f"EASY's {easy:.0f} s (no scheduler can beat {least_delay(jobs, devices) / easy:.2f}); "
        f"worst {summary['max_delay_s'] / 86400:.1f} days; {summary['preemptions']} "
        f"preemptions; {took}"
    )


def least_delay(jobs, devices):
    """A bound: while jobs that all started on arrival would overfill the pool, some must wait."""
    changes = [(job.submit_s, 1, job.devices) for job in jobs]
    changes += [(job.submit_s + job.runtime_s, -1, job.devices) for job in jobs]
    present, delay, before = {}, 0, 0
    for now, sign, size in sorted(changes):
        excess = sum(size * count for size, count in present.items()) - devices
        for large in sorted(present, reverse=True) if excess > 0 else ():
            waiting = min(present[large], max(0, -(-excess // large)))
            delay, excess = delay + waiting * (now - before), excess - waiting * large
        present[size], before = present.get(size, 0) + sign, now
    return delay / len(jobs)


def decision_p99(pending, grid, rounds=300, **settings):
    """Jobs end and arrive on a full pool of 8,960 devices. Every turn is timed."""
    dice, core, judge, now = random.Random(0), Scheduler(), LayoutCore(), 0.0
    hosts = emulate("v5p-17920") if grid else [HostInfo(f"h{n}", 4) for n in range(2240)]
    sizes = [1, 2, 4, 4, 8, 8, 16, 32, 64, 64, 128, 256, 512]
    flat = [Resources(max(1, size // 4), min(size, 4)) for size in sizes]
    shapes = [round_up("v5p-17920", size)[0] for size in sizes] if grid else flat
    times, held = [], {}

    def settle(messages):
        while True:
            began = time.process_time()
            events = core.decide(messages, now).events
            times.append(time.process_time() - began)
            messages = judge.decide(events, now).events
            for event in list(messages):
                if isinstance(event, layout.Placed | layout.Withdrawn):
                    new = {share.host for share in getattr(event, "shares", ())}
                    gone = sorted(held.get(event.job_id, set()) - new)
                    held[event.job_id] = new
                    freed = [membership.Freed(event.job_id, h, event.allocation) for h in gone]
                    messages += judge.decide(freed, now).events
            if not messages:
                return

    configured = Configured(ClusterSettings(**settings))
    joined = [membership.HostJoined(host, "", 0) for host in hosts]
    settle([configured, *judge.decide([configured, *joined], now).events])
    for _ in range(pending + 400):
        spec = JobSpec(
            command=("job",),
            queue=f"q{dice.randrange(4)}",
            priority=dice.choice(("low", "normal", "high")),
            estimate=dice.lognormvariate(8, 1.5),
            resumable=True,
            resources=dice.choice(shapes),
        )
        core.submit(f"u{dice.randrange(25)}", spec, now)
    settle([])
    gc.collect()
    times.clear()
    for _ in range(rounds):
        now += 10
        ending = membership.Finished(dice.choice(list(core.index.holders)), "completed", "")
        settle([ending, Command("u0", Submit({"command": ["job"], "queue": "q0"}))])
    return sorted(times)[len(times) * 99 // 100]


def decisions():
    for grid, settings in (
        (False, {}),
        (True, {}),
        (False, {"strategy": "priority", "reservation_policy": "fair"}),
        (False, {"strategy": "least_served"}),
    ):
        small, large = (decision_p99(pending, grid, **settings) for pending in (10_000, 100_000))
        name = f"{'torus' if grid else 'no grid'}, {' and '.join(settings.values()) or 'defaults'}"
        yield (
            f"{name}: p99 {1000 * small:.1f} ms with 10,000 pending; "
            f"{large / small:.1f} times that with 100,000"
        )


def main():
    parts = {part.__name__: part for part in (reference, least_served)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--traces", type=Path, help="the folder of traces")
    parser.add_argument("--only", nargs="+", choices=[*parts, "decisions"])
    parser.add_argument("--match", default="", help="only the traces whose names hold this")
    parser.add_argument("--unseen", type=Path, help="the folder of ElasticFlow's raw traces")
    arguments = parser.parse_args()
    chosen = arguments.only or [*(parts if arguments.traces else ()), "decisions"]
    if not arguments.traces and chosen != ["decisions"]:
        parser.error("those parts need --traces")
    for part in chosen:
        if part == "decisions":
            for line in decisions():
                print(f"decisions, {line}", flush=True)
            continue
        cases = [
            (name, read_trace(arguments.traces / name), devices, expected)
            for (name, devices), expected in read_reference(arguments.traces).items()
        ]
        if part == "least_served":
            unseen = unseen_traces(arguments.unseen) if arguments.unseen else ()
            cases += [(*case, None) for case in (*unseen, *like_jobs())]
        for name, jobs, devices, expected in cases:
            for line in parts[part](jobs, devices, expected) if arguments.match in name else ():
                print(f"{part}, {name} at {devices}: {line}", flush=True)


if __name__ == "__main__":
    main()
