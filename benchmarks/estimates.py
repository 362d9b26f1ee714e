"""Start estimates on public job traces, each with constants that were chosen without it.

    python benchmarks/estimates.py --traces FOLDER [--unseen FOLDER] [--records FOLDER]

Each trace is replayed once under `fifo` with run times hidden, and the evidence for every job's
estimate is recorded. All candidates are then scored on the records. For each trace, the candidate
that does best on the others is chosen, and only its figures on that trace are printed. A trace with
two pool sizes counts as one. The unseen traces take no part in any choice. It takes about four
minutes, of which `--records` saves three next time.
"""

import argparse
import heapq
import math
import pickle
from collections import deque
from itertools import product
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple
from unittest.mock import patch

from scheduling import POLICIES, read_reference, unseen_traces

from podyard.simulator import Pool, read_trace, simulate
from podyard_scheduler.forecast.blending import Blend, Evidence
from podyard_scheduler.forecast.calibration import TAIL, Calibration
from podyard_scheduler.forecast.rollout import SCENARIOS, Rollout
from podyard_scheduler.forecaster import ReplayForecaster

BLENDS = [
    Blend(*constants)
    for constants in product((0.7, 1, 1.5, math.inf), (0, 0.25, 0.5, 0.75, 1), (1, 2, 4))
]
#: The `step` of a `Calibration`.
STEPS = (0.125, 0.25, 0.5, 1, 2)


class Record(NamedTuple):
    """One job at its submission."""

    time: float
    wait: float
    #: The age of the oldest waiting job.
    naive: float
    #: `None` if the job had no prediction. Then no constant changes what it was `told`.
    evidence: Evidence | None
    told: tuple[float, float, float]


def quick_rollouts(devices):
    """A stand-in for `Rollout.run` that knows only `fifo` on a flat pool, and is much faster."""

    def run(rollout):
        lengths = yield from rollout._sample()
        jobs = sorted(rollout.jobs.values(), key=lambda job: job.number)
        running = [job for job in jobs if job.runs]
        starts = {job.job_id: [] for job in jobs if not job.runs}
        for scenario in range(SCENARIOS):
            now, free = rollout.now, devices - sum(job.devices for job in running)
            ends = sorted((now + lengths[job.job_id][scenario], job.devices) for job in running)
            for job_id, times in starts.items():
                size = rollout.jobs[job_id].spec.resources.devices_per_worker
                while free < size:
                    now, freed = heapq.heappop(ends)
                    free += freed
                if now == math.inf:
                    break
                free -= size
                heapq.heappush(ends, (now + lengths[job_id][scenario], size))
                times.append(now)
        return {job_id: sorted(t) for job_id, t in starts.items() if len(t) == SCENARIOS}

    return run


def record(jobs, devices, run_rollout):
    """Replay a trace through the real cores, and note what each job's estimate was made from."""
    real_wait, real_seconds, evidence = ReplayForecaster.wait, Blend.seconds, []

    def wait(forecaster, job_id, now):
        evidence.append(None)
        return real_wait(forecaster, job_id, now)

    def seconds(blend, given):
        evidence[-1] = given
        return real_seconds(blend, given)

    with (
        patch.object(ReplayForecaster, "wait", wait),
        patch.object(Blend, "seconds", seconds),
        patch.object(Rollout, "run", run_rollout),
    ):
        result = simulate(jobs, Pool(devices), POLICIES["fifo"], runtimes_known=False, eta=True)
    records, waiting = [], deque()
    for outcome, given in zip(result.outcomes, evidence, strict=True):
        now = outcome.job.submit_s
        while waiting and waiting[0].start_s <= now:
            waiting.popleft()
        naive = now - waiting[0].job.submit_s if waiting else 0
        records.append(Record(now, outcome.wait_s, naive, given, tuple(outcome.forecast)))
        waiting.append(outcome)
    return records


def errors(records, blend):
    """The mean absolute errors of the estimate and of the naive guess."""
    return (
        fmean(
            abs((blend.seconds(r.evidence) if r.evidence else r.told[0]) - r.wait) for r in records
        ),
        fmean(abs(r.naive - r.wait) for r in records),
    )


def error_ratio(records, blend):
    error, naive = errors(records, blend)
    return error / naive


def intervals(records, blend, step):
    """For each job that waited, its wait and the ends of its interval."""
    calibration = Calibration(step)
    for number, (now, wait, _, evidence, (_, low, high)) in enumerate(records):
        if evidence:
            calibration.learn(now, lambda number: records[number].time + records[number].wait)
            low, high = calibration.interval(blend.seconds(evidence), evidence.spread)
            calibration.watch(number, now, low, high)
        if wait:
            yield wait, low, high


def coverage(records, blend, step):
    """The share of waits inside their interval, and the median ratio of an interval's ends."""
    found = list(intervals(records, blend, step))
    return (
        fmean(low <= wait <= high for wait, low, high in found),
        median((high + 1) / (low + 1) for _, low, high in found),
    )


def coverage_error(records, blend, step):
    inside, _ = coverage(records, blend, step)
    return (inside - (1 - 2 * TAIL)) ** 2


def best(scores, without):
    """The candidate with the least mean score over all traces but one."""
    return min(scores, key=lambda c: fmean(s for t, s in scores[c].items() if t != without))


def figures(records, blend, step):
    error, naive = errors(records, blend)
    if not naive:
        return "no job waits"
    inside, width = coverage(records, blend, step)
    return (
        f"error {error:.0f} s, {error / naive:.2f} times the naive {naive:.0f} s; {inside:.0%} of "
        f"{sum(r.wait > 0 for r in records)} inside; high is {width:.1f} times low"
    )


def leave_one_out(traces):
    """Print each trace's figures, and return the constants that all traces together choose.

    `traces` has the records by trace, and then by pool size.
    """

    def score(measure, *candidate):
        return {
            name: fmean(measure(records, *candidate) for records in pools.values())
            for name, pools in traces.items()
        }

    blends, calibrations = {blend: score(error_ratio, blend) for blend in BLENDS}, {}
    for name in (*traces, None):
        blend = best(blends, name)
        if blend not in calibrations:
            calibrations[blend] = {c: score(coverage_error, blend, c) for c in STEPS}
        step = best(calibrations[blend], name)
        print(f"chosen {f'without {name}' if name else 'to ship'}: {blend}, step {step}")
        for devices, records in traces.get(name, {}).items():
            print(f"  at {devices}: {figures(records, blend, step)}", flush=True)
    return blend, step


def records_of(name, jobs, devices, folder):
    """A trace's records, from `folder` if an earlier run left them there."""
    kept = folder and folder / f"{name}-{devices}.pickle"
    if kept and kept.exists():
        return pickle.loads(kept.read_bytes())
    quick = quick_rollouts(devices)
    if record(jobs[:1000], devices, quick) != record(jobs[:1000], devices, Rollout.run):
        raise SystemExit(f"on {name}, the quick rollouts differ from the planner's")
    records = record(jobs, devices, quick)
    if kept:
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_bytes(pickle.dumps(records))
    return records


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--traces", type=Path, required=True, help="the folder of traces")
    parser.add_argument("--unseen", type=Path, help="the folder of ElasticFlow's raw traces")
    parser.add_argument("--records", type=Path, help="a folder that keeps records between runs")
    arguments = parser.parse_args()
    traces = {}
    for name, devices in read_reference(arguments.traces):
        jobs = read_trace(arguments.traces / name)
        traces.setdefault(name, {})[devices] = records_of(name, jobs, devices, arguments.records)
    blend, step = leave_one_out(traces)
    for name, jobs, devices in unseen_traces(arguments.unseen) if arguments.unseen else ():
        records = records_of(name, jobs, devices, arguments.records)
        print(f"  unseen {name} at {devices}: {figures(records, blend, step)}", flush=True)


if __name__ == "__main__":
    main()
