"""What Podyard adds to a step, on a real local cluster of two hosts with snapshots on.

python benchmarks/step.py [short long lora] [--rounds N]
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median

import baselines
from elastic import new_cluster

WORKERS = 2


def run(cluster, program, steps, params, **spec):
    """The times at which a job finished each step."""
    spec |= {"program": program, "workdir": str(baselines.WORKLOADS), "steps": steps}
    spec |= {"params": params, "resources": {"workers": WORKERS}}
    job = cluster.completed(cluster.client.submit(spec, ship=False), timeout=600).job_id
    return [row["time"] for row in cluster.client.history(job)]


def step_s(times):
    """A mean, so that snapshots count. It leaves out the first fifth, and the last steps."""
    times = times[len(times) // 5 : -2]
    return (times[-1] - times[0]) / (len(times) - 1)


def compare(title, ours, theirs, rounds, target):
    """The two take turns, since a machine's speed drifts."""
    pairs = [(step_s(ours()), step_s(theirs())) for _ in range(rounds)]
    ratios = sorted(one / other for one, other in pairs)
    one, other = (median(side) * 1000 for side in zip(*pairs, strict=True))
    print(f"{title}: {one:.2f} ms against {other:.2f} ms")
    print(
        f"  {median(ratios):.2f} times, from {ratios[0]:.2f} to {ratios[-1]:.2f} "
        f"(target: at most {target})",
        flush=True,
    )


def against_plain(cluster, title, module, steps, params, rounds, target):
    compare(
        title,
        lambda: run(cluster, f"{module}:program", steps, params),
        lambda: baselines.plain_steps(f"{module}:plain", WORKERS, steps, **params),
        rounds,
        target,
    )


def short(cluster, rounds):
    against_plain(cluster, "a Step over 300 arrays", "many_arrays", 4000, {}, rounds, 1.3)


def long(cluster, rounds):
    for form, module in ("Train", "transformer"), ("Step", "fsdp"):
        against_plain(cluster, form, module, 40, {"batch_size": 144}, rounds, 1.02)


def lora(cluster, rounds):
    params = {"batch_size": 4, "partitions": WORKERS, "context": 32}
    with tempfile.TemporaryDirectory() as folder:
        kept = {"dir": folder, "every_steps": 10}
        compare(
            "LoRA with frozen, and as a Step",
            lambda: run(cluster, "adapters:train", 20, params, checkpoint=kept),
            lambda: run(cluster, "adapters:step", 20, params),
            rounds,
            1.2,
        )
        later, once = (
            max(map(bytes_in, Path(folder).rglob(name))) for name in ("step-*", "frozen")
        )
    print(f"  each checkpoint {later / 1e6:.2f} MB (target: under 2), and {once / 1e6:.0f} MB once")


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


if __name__ == "__main__":
    parts = {part.__name__: part for part in (short, long, lora)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with new_cluster(WORKERS) as cluster:
        for name in options.parts:
            parts[name](cluster, options.rounds)
