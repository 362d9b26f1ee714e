"""How fast a local cluster starts and answers, and how much memory its services take."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil

from podyard import Client

SERVICES = ("scheduler", "layout", "membership")
#: The job's clock is this machine's, so it can say when it started.
CLOCK = [sys.executable, "-IS", "-c", "import time; print(time.time())"]
TARGETS = {
    "`podyard up`, three hosts, to ready": (4, "s"),
    "`Client.submit` to the command's first line": (0.3, "s"),
    "`podyard status`": (0.6, "s"),
    **{f"Resident memory of {service}": (80, "MB") for service in SERVICES},
}


def podyard(*words):
    """The seconds that a whole command takes, Python's start included, and its output."""
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "podyard", *words, "--json"], capture_output=True, check=True
    )
    return time.perf_counter() - started, json.loads(done.stdout)


def one_cluster(folder, jobs):
    """Yields the index of a target, and a figure for it."""
    workdir = folder / "job"
    workdir.mkdir()
    took, ready = podyard("up", "--hosts", "3", "--detach", "--dir", folder / "cluster")
    try:
        yield 0, took
        for number in range(jobs):
            # A new client and new code each time: connecting and shipping are part of the figure.
            (workdir / "main.py").write_text(f"NUMBER = {number}")
            submitted = time.time()
            with Client(ready["url"]) as client:
                job = client.submit({"command": CLOCK, "workdir": workdir})
                client.wait(job, timeout=60)
                yield 1, float(next(client.logs(job)).text) - submitted
            yield 2, podyard("status", job, "--url", ready["url"])[0]
        for index, service in enumerate(SERVICES, 3):
            yield index, psutil.Process(ready["processes"][service]).memory_info().rss / 1e6
    finally:
        podyard("down", "--dir", folder / "cluster")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clusters", type=int, default=5)
    parser.add_argument("--jobs", type=int, default=4, help="on each cluster")
    options = parser.parse_args()
    figures = defaultdict(list)
    for _ in range(options.clusters):
        with tempfile.TemporaryDirectory() as folder:
            for index, figure in one_cluster(Path(folder), options.jobs):
                figures[index].append(figure)

    print("| Measure | Target | Median | Worst | |\n|---|---|---|---|---|")
    for index, (measure, (target, unit)) in enumerate(TARGETS.items()):
        median, worst = statistics.median(figures[index]), max(figures[index])
        cells = (f"under {target} {unit}", f"{median:.2g} {unit}", f"{worst:.2g} {unit}")
        print(f"| {measure} | {' | '.join(cells)} | {'met' if median < target else 'missed'} |")


if __name__ == "__main__":
    main()
