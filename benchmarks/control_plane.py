"""How much the control plane holds, and how fast it comes back.

The services and the NATS server are real processes, with fsync on. Hosts are simulated, here:
they speak the executor's protocol, and run nothing.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import re
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import msgspec
import psutil

from podyard.local.nats_server import find_nats_server
from podyard_layout.emulation import emulate
from podyard_proto import subjects
from podyard_proto.hosts import Desired, Exit, Heartbeat, JobReport, WorkerReport
from podyard_proto.inventory import HostInfo
from podyard_proto.subjects import ANY, SERVICES
from podyard_shared import bus

COMMAND = {"command": ["true"]}
PROGRAM = {"program": "train:program", "steps": 10**6, "params": {"learning_rate": 3e-4}}
STEP_S = 0.5
_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Replica:
    def __init__(self, plane, service):
        self.port = free_port()
        flags = ("--url", plane.url, "--http", f"127.0.0.1:{self.port}", "--config", plane.config)
        command = (sys.executable, "-m", "podyard", "serve", service, *flags)
        self.process = plane.spawn(service, command)

    async def get(self, path):
        with contextlib.suppress(OSError):
            reply = await asyncio.to_thread(_open, f"http://127.0.0.1:{self.port}{path}")
            return reply.read().decode()
        return ""

    async def ready(self):
        while not await self.get("/healthz"):
            if self.process.poll() is not None:
                raise SystemExit(f"a service exited with code {self.process.returncode}")
            await asyncio.sleep(0.02)
        return self

    async def metric(self, name):
        found = re.search(rf"^{re.escape(name)}\S* (\S+)$", await self.get("/metrics"), re.M)
        return float(found[1]) if found else 0.0


class Plane:
    def __init__(self, folder):
        self.folder, self.config, self._processes = folder, folder / "cluster.toml", []
        self.config.write_text('failure_timeout = "5s"')
        listen = f"127.0.0.1:{free_port()}"
        self.url = f"nats://{listen}"
        store = {"store_dir": str(folder), "sync_interval": "always"}
        (folder / "nats.conf").write_text(json.dumps({"listen": listen, "jetstream": store}))

    def spawn(self, name, command):
        with (self.folder / f"{name}.log").open("ab") as log:
            self._processes.append(psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT))
        return self._processes[-1]

    @classmethod
    @contextlib.asynccontextmanager
    async def running(cls, infos):
        with tempfile.TemporaryDirectory() as folder:
            plane, hosts = cls(Path(folder)), None
            try:
                plane.nats = plane.spawn("nats", (find_nats_server(), "-c", f"{folder}/nats.conf"))
                plane.services = {service: Replica(plane, service) for service in SERVICES}
                for replica in plane.services.values():
                    await replica.ready()
                plane.client = await bus.connect(plane.url, name="admin")
                hosts = asyncio.create_task(Hosts(infos).serve(plane.url))
                while await plane.hosts("ready") < len(infos):
                    await asyncio.sleep(0.2)
                yield plane
                await bus.close(plane.client)
            finally:
                await bus.cancel(*filter(None, [hosts]))
                for process in plane._processes:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
                    process.wait()

    async def hosts(self, state):
        return await self.services["membership"].metric(f'podyard_hosts{{state="{state}"}}')

    def megabytes(self):
        return {name: r.process.memory_info().rss / 1e6 for name, r in self.services.items()}

    def processor_seconds(self):
        processes = {name: r.process for name, r in self.services.items()} | {"nats": self.nats}
        return {name: sum(process.cpu_times()[:2]) for name, process in processes.items()}


class Hosts:
    """A command ends at once, and a program steps until it is stopped."""

    def __init__(self, infos):
        self._infos = {info.name: info for info in infos}
        self._desired = {name: Desired("boot", 0, 1, ()) for name in self._infos}
        self._decode = msgspec.json.Decoder(Desired).decode

    async def serve(self, url):
        client = self._client = await bus.connect(url, name="hosts")
        try:
            await client.subscribe(subjects.desired(ANY), cb=self._obey)
            await client.subscribe(subjects.ping(ANY), cb=self._pong)
            names, due = list(self._infos), time.monotonic()
            for turn in itertools.count():
                for name in names[turn % 200 :: 200]:
                    await self._beat(name)
                due += 1 / 200
                await asyncio.sleep(due - time.monotonic())
        finally:
            await bus.close(client)

    async def _obey(self, message):
        name, desired = message.subject.split(".")[-2], self._decode(message.data)
        if desired.version > self._desired[name].version:
            self._desired[name] = desired
            await self._beat(name)

    async def _pong(self, message):
        await self._client.publish(message.reply, b"")

    async def _beat(self, name):
        desired = self._desired[name]
        jobs = tuple(map(self._report, desired.assignments))
        beat = Heartbeat("boot", self._infos[name], 1, desired.version, jobs=jobs)
        await bus.send(self._client, subjects.heartbeat(name), beat)

    def _report(self, job):
        worker, step = None, int(time.monotonic() / STEP_S) % 10**5 + 2
        if job.generation and job.spec.command:
            worker = WorkerReport(job.generation.number, 1, exit=Exit("finished"))
        elif job.generation:
            metrics, exit = {"loss": 1 / step, "accuracy": 0.5}, job.ending and Exit("stopped")
            worker = WorkerReport(
                job.generation.number, 1, "computing", step, step, metrics, STEP_S, 0.1, exit=exit
            )
        snapshots = (step - 1, step) if worker and job.spec.program else ()
        return JobReport(job.job_id, job.allocation, 1, worker=worker, snapshots=snapshots)


_requests = itertools.count()


async def ask(client, verb, body, patience=5.0, user="admin"):
    data = msgspec.json.encode(body)
    while True:
        try:
            reply = await client.request(subjects.command(user, verb), data, patience)
        except bus.BUS_ERRORS:
            await asyncio.sleep(0.02)
            continue
        answer = msgspec.json.decode(reply.data)
        if answer["type"] == "Refused":
            raise SystemExit(answer["message"])
        return answer


async def submit(client, job, **options):
    return await ask(client, "submit", {"job": job, "request_id": str(next(_requests))}, **options)


async def submit_all(plane, jobs, clients=32):
    """Each client waits for one answer before it sends the next. Returns the waits."""
    jobs, waits = iter(jobs), []

    async def one(user):
        client = await bus.connect(plane.url, name=user)
        for job in jobs:
            began = time.perf_counter()
            await submit(client, job, user=user)
            waits.append(time.perf_counter() - began)
        await bus.close(client)

    await asyncio.gather(*(one(f"user-{n}") for n in range(clients)))
    return waits


def row(measure, target, figure, met=None):
    verdict = {True: "met", False: "missed", None: ""}[met]
    print(f"| {measure} | {target} | {figure} | {verdict} |", flush=True)


def each(figures, form):
    return ", ".join(f"{name} {form.format(figure)}" for name, figure in figures.items())


async def submissions():
    async with Plane.running(emulate("v5e-256")) as plane:
        began = time.perf_counter()
        waits = await submit_all(plane, [PROGRAM] * 20_000)
        rate = len(waits) / (time.perf_counter() - began)
    p99_ms = 1000 * statistics.quantiles(waits, n=100)[98]
    row("Submissions from 32 clients", "at least 1,000 a second", f"{rate:,.0f}", rate >= 1000)
    row("Their p99", "under 100 ms", f"{p99_ms:.0f} ms", p99_ms < 100)


async def pod(seconds=40, name="v5p-17920"):
    """The pod is full of programs, and one is cancelled each second, to make room for others."""
    infos, pick = emulate(name), random.Random(0).choice
    async with Plane.running(infos) as plane:
        sizes = [pick([1, 1, 2, 4, 8, 16, 16]) for _ in range(10_600)]
        await submit_all(plane, (PROGRAM | {"resources": {"workers": n}} for n in sizes), 8)
        await asyncio.sleep(3)
        first = (await ask(plane.client, "jobs", {}))["jobs"]
        before, began, peak = plane.processor_seconds(), time.monotonic(), plane.megabytes()
        for second, job in zip(range(1, seconds + 1), first, strict=False):
            await ask(plane.client, "cancel", {"job_id": job["job_id"]})
            await asyncio.sleep(began + second - time.monotonic())
            peak = {name: max(peak[name], now) for name, now in plane.megabytes().items()}
        took = time.monotonic() - began
        cores = {n: (after - before[n]) / took for n, after in plane.processor_seconds().items()}
        working = await plane.services["membership"].metric('podyard_workers{state="active"}')
        (queue,) = (await ask(plane.client, "queue", {}))["queues"]
        lost = (plane.folder / "membership.log").read_text().count('"HostChanged"')
    load = f"{len(infos):,} hosts, {working:,.0f} workers, {queue['queue_depth']:,} jobs queued"
    row(f"{load}: false failures", "none", lost, lost == 0)
    row("Cores used", "membership under 0.5", each(cores, "{:.2f}"), cores["membership"] < 0.5)
    row("Peak memory", "each under 300 MB", each(peak, "{:.0f} MB"), max(peak.values()) < 300)


async def failover():
    """A job that runs to its end needs decisions of all three services."""
    async with Plane.running(emulate("v5e-256")) as plane:
        await submit_all(plane, [PROGRAM | {"resources": {"accelerator": "h100"}}] * 10_000)

        async def decision():
            job = {"job_id": (await submit(plane.client, COMMAND, patience=0.2))["job_id"]}
            while (await ask(plane.client, "status", job, 0.2))["state"] != "completed":
                await asyncio.sleep(0.01)

        for how, number, standby in (
            ("killed", signal.SIGKILL, True),
            ("frozen", signal.SIGSTOP, True),
            ("killed with no standby, and started again,", signal.SIGKILL, False),
        ):
            worst = dict.fromkeys(SERVICES, 0.0)
            for service in SERVICES * 2:
                old = plane.services[service]
                new = await Replica(plane, service).ready() if standby else None
                began = time.perf_counter()
                old.process.send_signal(number)
                plane.services[service] = new or Replica(plane, service)
                await decision()
                worst[service] = max(worst[service], time.perf_counter() - began)
                old.process.kill()
            met = max(worst.values()) < 3
            row(f"Leader {how} to a new job's end", "under 3 s", each(worst, "{:.1f} s"), met)


async def history(jobs):
    """Jobs go through their whole life, so that each service sees a dozen events for each."""
    async with Plane.running([HostInfo(f"host-{n}", 4) for n in range(256)]) as plane:

        async def finish(count):
            for _ in range(count // 500):
                await submit_all(plane, [COMMAND] * 500)
                while any(q["queue_depth"] > 250 for q in await queues()):
                    await asyncio.sleep(0.05)
            while any(q["queue_depth"] + q["running"] for q in await queues()):
                await asyncio.sleep(0.05)
            return plane.megabytes()

        async def queues():
            return (await ask(plane.client, "queue", {}))["queues"]

        sizes = [await finish(jobs) for _ in range(10)]
        small, large = sizes[0], sizes[-1]
        growth = {name: large[name] / small[name] for name in SERVICES}
        figure = ", ".join(f"{name} {small[name]:.0f} to {large[name]:.0f} MB" for name in SERVICES)
        measure = f"From {jobs:,} finished jobs to {10 * jobs:,}"
        row(measure, "memory flat (within 20%)", figure, max(growth.values()) < 1.2)
        series = ", ".join(f"{size['scheduler']:.0f}" for size in sizes)
        row(f"The scheduler after each {jobs:,}", "", f"{series} MB")
        events = {n: await r.metric("podyard_events_total") for n, r in plane.services.items()}
        took = {}
        for service, old in plane.services.items():
            old.process.kill()
            began = time.perf_counter()
            await Replica(plane, service).ready()
            took[service] = time.perf_counter() - began
        measure = f"Restart after these events: {each(events, '{:,.0f}')}"
        row(measure, "under 5 s", each(took, "{:.1f} s"), max(took.values()) < 5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {part.__name__: part for part in (submissions, pod, failover)}
    parts["history"] = lambda: history(options.jobs)
    parser.add_argument("--only", choices=parts, action="append")
    parser.add_argument("--jobs", type=int, default=10_000, help="for history; a multiple of 500")
    options = parser.parse_args()
    print("| Measure | Target | Measured | |\n|---|---|---|---|")
    for name in options.only or parts:
        asyncio.run(parts[name]())
