"""`podyard fetch` of one large output from a secured cluster, while a user submits jobs."""

import argparse
import hashlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from podyard import Client
from podyard_proto.subjects import SERVICES

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.secured import Secured

WRITER = (
    "import os\nwith open('model', 'wb') as f:\n for _ in range({}): f.write(os.urandom(2**20))"
)
TARGET_MB_PER_S, TARGET_MB, TARGET_P99_MS = 100, 200, 100


def submit_while(client, goes_on):
    """Milliseconds for each submission, of jobs that wait for more hosts than there are."""
    spec = {"command": ["true"], "resources": {"workers": 2}}
    times = []
    while goes_on():
        began = time.perf_counter()
        client.submit(spec, ship=False)
        times.append(1000 * (time.perf_counter() - began))
        time.sleep(0.02)
    return times


def p99(times):
    return statistics.quantiles(times, n=100, method="inclusive")[-1]


def verdict(is_met):
    return "met" if is_met else "missed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=2048)
    size = parser.parse_args().mib
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "code").mkdir()
        with Secured(folder, user=["alice"], host=["h0"]) as cluster:
            cluster.start(*SERVICES, "h0")
            url = cluster.url("alice")
            with Client(url) as client:
                writer = [sys.executable, "-c", WRITER.format(size)]
                job = client.wait(client.submit({"command": writer, "workdir": folder / "code"}))
                assert job.outputs == {"model": size * 2**20}, job
                os.sync()
                until = time.monotonic() + 5
                calm = submit_while(client, lambda: time.monotonic() < until)

                words = ["fetch", job.job_id, "--to", folder / "to", "--url", url]
                began = time.perf_counter()
                fetch = subprocess.Popen([sys.executable, "-m", "podyard", *words])
                watched = {"fetch": fetch, "executor": cluster.running["h0"]}
                peak = dict.fromkeys(watched, 0)

                def is_fetching():
                    for who, process in watched.items():
                        peak[who] = max(peak[who], psutil.Process(process.pid).memory_info().rss)
                    return fetch.poll() is None

                busy = submit_while(client, is_fetching)
                took = time.perf_counter() - began
                with (folder / "to" / "model").open("rb") as file:
                    digest = hashlib.file_digest(file, "sha256").hexdigest()
                assert fetch.returncode == 0 and digest == client.files(job.job_id)[0].sha256

    speed, most = size * 2**20 / took / 1e6, max(peak.values()) / 1e6
    print(f"{speed:.0f} MB/s; at least {TARGET_MB_PER_S} is {verdict(speed >= TARGET_MB_PER_S)}")
    memory = ", ".join(f"{who} {rss / 1e6:.0f} MB" for who, rss in peak.items())
    print(f"Memory: {memory}; under {TARGET_MB} is {verdict(most < TARGET_MB)}")
    print(
        f"p99 of {len(busy)} submissions: {p99(busy):.0f} ms; with no fetch {p99(calm):.0f} ms; "
        f"under {TARGET_P99_MS} is {verdict(p99(busy) < TARGET_P99_MS)}"
    )


if __name__ == "__main__":
    main()
