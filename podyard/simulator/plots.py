"""Pictures of replays. Matplotlib is an extra, and is loaded only to draw."""

from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path

from podyard import plotting
from podyard.simulator.results import Result

_BUCKETS = 200


def draw(results: Mapping[str, Result], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4), layout="constrained")
    waits, use = figure.subplots(1, 2)
    for title, result in results.items():
        name = plotting.label(title)
        lines = waits.ecdf([job.wait_s for job in result.outcomes], label=name)
        if result.preemptions or result.migrations or result.interruptions:
            delays = [job.delay_s for job in result.outcomes]
            waits.ecdf(delays, color=lines.get_color(), ls=":", label=f"{name}, whole delay")
        shares, edges = _utilisation(result)
        use.stairs(shares, [edge / 3600 for edge in edges], baseline=None, label=name)
    waits.set_xscale("symlog", linthresh=10)
    waits.set(xlabel="wait (s)", ylabel="share of jobs that waited no longer", xlim=(0, None))
    use.set(xlabel="time (h)", ylabel="share of devices held", ylim=(0, 1.02))
    waits.legend()
    figure.savefig(path)


def _utilisation(result: Result) -> tuple[list[float], list[float]]:
    """The mean over each of equal spans of time, and those spans' edges."""
    start = result.in_use[0].time
    width = (result.in_use[-1].time - start) / _BUCKETS or 1.0
    shares = [0.0] * _BUCKETS
    for (began, devices), (ended, _) in pairwise(result.in_use):
        low, high = (began - start) / width, (ended - start) / width
        for bucket in range(int(low), min(int(high) + 1, _BUCKETS)):
            shares[bucket] += (min(high, bucket + 1) - max(low, bucket)) * devices / result.devices
    return shares, [width * bucket for bucket in range(_BUCKETS + 1)]
