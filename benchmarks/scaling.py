"""The `throughput` and `cost` policies, driven by measured scaling curves.

    python benchmarks/scaling.py TRACES

Each curve is one model at one batch size per device, from scaling_pollux_t4.csv (Qiao et al.,
"Pollux", OSDI 2021). A job of a day at its best fixed size starts on 4 workers of one device,
sees its speed with 1% of noise after each cooldown, and pays 2 s for each resize.
"""

import collections
import csv
import random
import sys
from pathlib import Path
from statistics import median

from podyard_membership.jobs.size_search import Goal, choose, needed_speed

COOLDOWN_S, RESIZE_S, NOISE, JOB_S = 60, 2, 0.01, 24 * 3600


def read_curves(path):
    curves = collections.defaultdict(dict)
    with path.open() as file:
        for row in csv.DictReader(file):
            key = row["model"], row["batch_per_device"]
            curves[key][int(row["devices"])] = float(row["samples_per_s"])
    return curves


def run(curve, work, priced, deadline=None):
    """The job's seconds, its device-seconds, and the sizes that it went through."""
    noise, speeds, total = random.Random(0), {}, work
    sizes, seconds, cost = [min(curve, key=lambda size: abs(size - 4))], 0.0, 0.0
    while work > 0:
        size = sizes[-1]
        spent = min(COOLDOWN_S, work / curve[size] + 1e-9)
        work, seconds, cost = work - spent * curve[size], seconds + spent, cost + spent * size
        speeds.setdefault(size, curve[size] * noise.gauss(1, NOISE))
        needed = needed_speed(total, total - work, deadline, seconds, COOLDOWN_S) if deadline else 0
        choice = choose(Goal(1.0 if priced else None, needed), sorted(curve), speeds, size)
        if choice.workers != size and work > 0:
            sizes.append(choice.workers)
            seconds, cost = seconds + RESIZE_S, cost + RESIZE_S * choice.workers
    return seconds, cost, sizes


def judge(curve, policy):
    """The policy's time or cost over the best fixed size's, whether it was on time, its sizes."""
    fastest = max(curve.values())
    if policy == "throughput":
        seconds, _, sizes = run(curve, JOB_S * fastest, priced=False)
        return seconds / JOB_S, True, sizes
    deadline = JOB_S if policy == "cost, with a deadline" else None
    needed = fastest / 2 if deadline else 0
    best = min((size for size in curve if curve[size] >= needed), key=lambda n: n / curve[n])
    work = JOB_S * (needed or curve[best])
    seconds, cost, sizes = run(curve, work, True, deadline)
    return cost / (work / curve[best] * best), seconds <= (deadline or seconds), sizes


def main(traces):
    curves = read_curves(traces / "scaling_pollux_t4.csv")
    for policy in ("throughput", "cost", "cost, with a deadline"):
        results = {name: judge(curve, policy) for name, curve in curves.items()}
        ratios = {name: ratio for name, (ratio, _, _) in results.items()}
        worst = max(ratios, key=ratios.get)
        visits = [collections.Counter(sizes) for _, _, sizes in results.values()]
        print(
            f"{policy}: median {median(ratios.values()):.3f} times the best fixed size, worst "
            f"{ratios[worst]:.3f} ({' at '.join(worst)}); "
            f"{sum(ratio <= 1.05 for ratio in ratios.values())} of {len(curves)} within 5%, "
            f"{sum(not on_time for _, on_time, _ in results.values())} late; "
            f"at most {max(sum(v.values()) - 1 for v in visits)} resizes, "
            f"no size more than {max(max(v.values()) for v in visits)} times"
        )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
