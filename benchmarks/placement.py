"""What geometry costs: delay and utilisation on pods against a flat pool, and time to place.

    python benchmarks/placement.py TRACES [--only latency|delay|noise|utilization]

TRACES is the folder of public traces. Replays go through the real scheduler and layout cores,
with `fifo`, backfill and known run times, and every move or restart costs its job 60 s.
"""

import argparse
import csv
import math
import random
import sys
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median

from podyard.simulator import Pool, Result, TraceJob, read_faults, read_trace, simulate
from podyard_layout.core import LayoutCore
from podyard_layout.emulation import emulate, round_up
from podyard_proto import layout, membership, scheduler
from podyard_proto.job import JobSpec
from podyard_shared.fleet import Need
from podyard_shared.settings.cluster import ClusterSettings
from podyard_shared.settings.layout import LayoutSettings, Policy

MOVE_S = 60.0
DAY_S = 86400
#: The devices that each trace is meant for. It gets the fewest pods that have as many.
TRACES = {
    "philly_2017_oct": 704,
    "itp_2021_cluster04": 576,
    "lingjun_2023": 1024,
    "helios_venus_2020_2vc": 176,
    "sdsc_sp2_1998": 128,
}
SATURATED_DAYS = 15
OFFERED_LOAD = 2.0
#: A job of half the pod or more. Utilisation alone would hide that such jobs cannot start.
LARGE_CHIPS = 2048


def replay(jobs, pool, placement: Policy = "pack", optimize=True, faults=()) -> Result:
    chosen = LayoutSettings(placement=placement, optimize=optimize, move_cost=MOVE_S)
    return simulate(jobs, pool, ClusterSettings(layout=chosen), faults=faults, restart_cost=MOVE_S)


def rounded(jobs, pod):
    sizes = {size: round_up(pod, size)[1] for size in {job.devices for job in jobs}}
    return [replace(job, devices=sizes[job.devices]) for job in jobs]


def delay(traces: Path) -> bool:
    print("Mean delay on v5e-256 pods, as a multiple of a flat pool's (target: at most 1.10)\n")
    print("| trace | pods | flat pool | pack | moves | no moves | first fit, no moves |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    worst = 0.0
    for name, devices in TRACES.items():
        jobs = rounded(read_trace(traces / f"{name}.csv"), "v5e-256")
        pool = Pool(pod="v5e-256", pods=math.ceil(devices / 256))
        flat = replay(jobs, Pool(256 * pool.pods)).summary()["mean_delay_s"]
        runs = replay(jobs, pool), replay(jobs, pool, optimize=False)
        runs += (replay(jobs, pool, "first_fit", optimize=False),)
        pack, still, first = (run.summary()["mean_delay_s"] / flat for run in runs)
        cells = f"{flat:,.0f} s | {pack:.2f} | {runs[0].migrations} | {still:.2f} | {first:.2f}"
        print(f"| {name} | {pool.pods} | {cells} |", flush=True)
        worst = max(worst, pack)
    return worst <= 1.10


def noise(traces: Path) -> bool:
    """A few large jobs decide lingjun's mean, so one replay of it says little."""
    print("The same on lingjun, with each run time longer by a random part of a minute\n")
    jobs, ratios = rounded(read_trace(traces / "lingjun_2023.csv"), "v5e-256"), []
    for seed in range(1, 6):
        dice = random.Random(seed)
        varied = [replace(job, runtime_s=job.runtime_s + dice.randrange(60)) for job in jobs]
        pools = Pool(1024), Pool(pod="v5e-256", pods=4)
        flat, pods = (replay(varied, pool).summary()["mean_delay_s"] for pool in pools)
        ratios.append(pods / flat)
    print(", ".join(f"{ratio:.2f}" for ratio in ratios) + f"; mean {fmean(ratios):.2f}")
    return fmean(ratios) <= 1.10


def production_mix(traces: Path) -> tuple[list[int], list[float]]:
    """Sizes in chips, and how common each is. Some shapes exist only behind optical switches."""
    with (traces / "tpu_v4_slice_shapes.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    return [int(row["chips"]) for row in rows], [float(row["percent"]) for row in rows]


def saturating_jobs(traces: Path, start_s: float, seed: int) -> list[TraceJob]:
    """The mix has no run times, so they are drawn from the one trace of language models."""
    dice = random.Random(seed)
    sizes, weights = production_mix(traces)
    runtimes = [job.runtime_s for job in read_trace(traces / "lingjun_2023.csv")]
    gap_s = fmean(sizes, weights) * fmean(runtimes) / (4096 * OFFERED_LOAD)
    jobs, now = [], start_s
    while now < start_s + SATURATED_DAYS * DAY_S:
        (chips,) = dice.choices(sizes, weights)
        jobs.append(TraceJob(str(len(jobs)), round(now), dice.choice(runtimes), chips))
        now += dice.expovariate(1 / gap_s)
    return jobs


def busy(result: Result, start_s: float) -> float:
    """The share of devices that jobs held, from the third day until jobs stop arriving."""
    start_s, end_s = start_s + 2 * DAY_S, start_s + SATURATED_DAYS * DAY_S
    held = sum(
        devices * max(0, min(until, end_s) - max(since, start_s))
        for (since, devices), (until, _) in pairwise(result.in_use)
    )
    return held / (result.devices * (end_s - start_s))


def large_starts(result: Result, start_s: float) -> int:
    end_s = start_s + SATURATED_DAYS * DAY_S
    return sum(job.devices >= LARGE_CHIPS and job.start_s < end_s for job in result.outcomes)


def utilization(traces: Path) -> bool:
    print("Utilisation of a saturated 4,096-chip v4 pod (aim: 90% of a flat pool's)\n")
    print("| faults | from day | flat pool | pod | ratio | moves | large jobs started: flat, pod |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    fault_trace, worst = read_faults(traces / "faults_infinitehbd.csv"), 1.0
    for faults in ((), fault_trace):
        for day in (100, 200):
            jobs = saturating_jobs(traces, day * DAY_S, seed=day)
            runs = [replay(jobs, pool, faults=faults) for pool in (Pool(4096), Pool(pod="v4-8192"))]
            flat, pod = (busy(run, day * DAY_S) for run in runs)
            large = ", ".join(str(large_starts(run, day * DAY_S)) for run in runs)
            cells = f"{flat:.1%} | {pod:.1%} | {pod / flat:.1%} | {runs[1].migrations} | {large}"
            print(f"| {'yes' if faults else 'no'} | {day} | {cells} |", flush=True)
            worst = min(worst, pod / flat)
    return worst >= 0.9


def latency(traces: Path) -> bool:
    """Jobs of the production mix come and go. One placement is the search and layout's commit."""
    print("One placement on a half-full 8,960-chip v5p pod (target: p99 under 10 ms)\n")
    print("| policy | placements | median | p99 | slowest |")
    print("|---|--:|--:|--:|--:|")
    sizes, weights = production_mix(traces)
    specs = {n: JobSpec(command=("job",), resources=round_up("v5p-17920", n)[0]) for n in sizes}
    worst = 0.0
    for policy in ("pack", "spread", "coolest"):
        core, dice, running, times = LayoutCore(), random.Random(0), [], []
        core.decide([membership.HostJoined(host, "", 0) for host in emulate("v5p-17920")], 0)
        fleet = core.ledger.fleet
        for number in range(2000):
            while fleet.free() < fleet.total() / 2:
                job_id, shares = running.pop(dice.randrange(len(running)))
                freed = [membership.Freed(job_id, share.host, 2) for share in shares]
                core.decide([scheduler.Revoked(job_id, 2, "ended", ""), *freed], 0)
            job_id, spec = f"j-{number}", specs[dice.choices(sizes, weights)[0]]
            began = time.perf_counter()
            if shares := fleet.find(Need.of(spec, policy), spec.resources.workers):
                plan = scheduler.Allocated(job_id, 1, "user", spec, shares, len(shares), "")
                (answer,) = core.decide([plan], 0).events
                times.append(1000 * (time.perf_counter() - began))
                assert isinstance(answer, layout.Placed), answer
                running.append((job_id, shares))
        p99 = sorted(times)[math.ceil(0.99 * len(times)) - 1]
        figures = " | ".join(f"{ms:.2f} ms" for ms in (median(times), p99, max(times)))
        print(f"| {policy} | {len(times)} | {figures} |", flush=True)
        worst = max(worst, p99)
    return worst < 10


def main() -> int:
    parts = {part.__name__: part for part in (latency, delay, noise, utilization)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("traces", type=Path, help="the folder of public traces")
    parser.add_argument("--only", choices=parts)
    arguments = parser.parse_args()
    missed = 0
    for part in [parts[arguments.only]] if arguments.only else parts.values():
        met = part(arguments.traces)
        print(f"\n{'Met' if met else 'Missed'}.\n")
        missed += not met
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
