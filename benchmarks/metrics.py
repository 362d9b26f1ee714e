"""What metrics cost: a worker's calls in one step, and a scrape of each service on a full cluster.

The three real cores are wired together in this process, with stand-ins for the executors. A scrape
is a real HTTP request to the shell's own server. The executor's job has every device.
"""

import argparse
import asyncio
import contextlib
import socket
import statistics
import threading
import time
from collections import deque

from podyard_executor import metrics as executor_metrics
from podyard_executor.common.protocol import Launch
from podyard_executor.worker.reporting.channel import Channel
from podyard_executor.worker.reporting.progress import ProgressReporter, StepReport, Workload
from podyard_executor.worker.reporting.stopwatch import stopwatch
from podyard_layout import service as layout
from podyard_layout.emulation import emulate
from podyard_membership import service as membership
from podyard_proto import subjects
from podyard_proto.accounting import Goodput, Spent
from podyard_proto.hosts import Generation, Heartbeat, JobReport, WorkerReport
from podyard_proto.job_verbs import Submit
from podyard_proto.output import Progress
from podyard_scheduler import service as scheduler
from podyard_shared.daemon import monitoring
from podyard_shared.settings.cluster import ClusterSettings
from podyard_shared.shell.core import Command, Configured, Report

POD = "v5p-17920"
METRICS = {f"metric_{n}": 0.5 for n in range(20)}


def step_cost(devices: int, steps: int = 2000) -> float:
    """The calls that `WorkerLoop.take_step` makes on rank 0, while its reports are sent."""
    ours, theirs = socket.socketpair()

    def discard() -> None:
        while theirs.recv(2**20):
            pass

    threading.Thread(target=discard, daemon=True).start()
    reporter = ProgressReporter(Channel(ours), Launch(Generation(1, (), 0), 0, {}, (), 0))
    reporter.start()
    reporter.restored(0, Workload(device_names=[f"tpu/{n}" for n in range(devices)]), {})
    with contextlib.redirect_stderr(None), contextlib.redirect_stdout(None):
        # The first step is announced in the log.
        reporter.stepped(StepReport(METRICS, 0.1, 0.1, "success", [1] * devices, {}))
    began = time.perf_counter()
    for _ in range(steps):
        reporter.enter("computing")
        with stopwatch.timing("data"):
            pass
        reporter.enter("reducing")
        reporter.enter("computing")
        with stopwatch.timing("saving"):
            pass
        reporter.stepped(StepReport(METRICS, 0.1, 0.1, "success", [1] * devices, {}))
        reporter.enter("saving")
    return (time.perf_counter() - began) / steps


def full_cluster(jobs: int) -> dict:
    """Every host runs a job of its own, and the other jobs wait."""
    services = {m.__name__.split(".")[0][8:]: m.build() for m in (scheduler, layout, membership)}
    inboxes = {name: deque([Configured(ClusterSettings())]) for name in services}
    hosts = {subjects.desired(info.name): info for info in emulate(POD)}
    now = time.time()

    def beat(info, version=0, reports=()):
        heartbeat = Heartbeat("boot", info, 1, version, jobs=reports, metrics_address="10.0.0.1:1")
        inboxes["membership"].append(Report(info.name, heartbeat))

    def report(job):
        worker = job.generation and WorkerReport(job.generation.number, 1, "computing", 5, 5)
        return JobReport(job.job_id, job.allocation, port=1, worker=worker)

    def settle():
        while any(inboxes.values()):
            for name, inbox in inboxes.items():
                turn = services[name].core.decide([inbox.popleft() for _ in range(len(inbox))], now)
                for other, service in services.items():
                    inboxes[other] += turn.events if name in service.follows else ()
                for subject, sent in turn.sends:
                    if subject in hosts:
                        beat(hosts[subject], sent.version, tuple(map(report, sent.assignments)))

    for info in hosts.values():
        beat(info)
    settle()
    for n in range(jobs):
        job = {"program": "train:program", "steps": 1000, "queue": f"queue-{n % 10}"}
        inboxes["scheduler"].append(Command(f"user-{n % 100}", Submit(job)))
    settle()
    index = services["scheduler"].core.index
    assert len(index.holders) == len(hosts) and len(index.live_jobs) == jobs
    assert all(live.job.generation_workers for live in index.holders.values())
    inboxes["scheduler"] += (Report(job_id, progress(job_id, 4)) for job_id in index.holders)
    settle()
    return services


def progress(job_id: str, devices: int) -> Progress:
    return Progress(
        job_id, 5, 1000, time.time(), 1, METRICS, 0, 0, 0.1,
        partitions_by_device={f"tpu/{n}": 5 for n in range(devices)},
        batch_size=64, step_flops=1e12, spent=Spent(Goodput(0.5), time.time()),
    )  # fmt: skip


async def scrape(name: str, collect, targets=None) -> None:
    server = await monitoring.serve("127.0.0.1:0", monitoring.new_registry(collect), str, targets)
    for path in ("/metrics", "/targets") if targets else ("/metrics",):
        times, cpu = [], time.process_time()
        for _ in range(9):
            began = time.perf_counter()
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            writer.write(f"GET {path} HTTP/1.1\r\n\r\n".encode())
            body = await reader.read()
            times.append(1000 * (time.perf_counter() - began))
            writer.close()
            assert body.startswith(b"HTTP/1.1 200")
        print(
            f"{name + ' ' + path:<20} median {statistics.median(times):6.1f} ms, "
            f"slowest {max(times):6.1f} ms, CPU {1000 * (time.process_time() - cpu) / 9:6.1f} ms, "
            f"{len(body) / 1000:5.0f} kB"
        )
    server.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    jobs = parser.parse_args().jobs
    services = full_cluster(jobs)
    hosts = len(services["membership"].core.state.hosts)
    print(f"A scrape with {hosts:,} hosts and {jobs:,} jobs (target: under 200 ms)")
    for name, service in services.items():
        asyncio.run(scrape(name, service.metrics, service.targets))
    newest = {"j-0": progress("j-0", 4 * hosts)}
    asyncio.run(scrape("executor", lambda: executor_metrics.of_jobs(newest)))
    print("Metric calls in a step (target: under 1 ms)")
    for devices in (8, 256, 4 * hosts):
        print(f"{devices:>6} devices {1000 * step_cost(devices):8.3f} ms")


if __name__ == "__main__":
    main()
