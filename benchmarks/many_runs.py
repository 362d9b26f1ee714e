"""Sweeps, comparisons, searches and curves, at the sizes of a busy researcher.

The services and the NATS server are real, with fsync on, and the hosts are simulated as in
control_plane.py. Histories are written to the output stream as an executor writes them.
"""

import argparse
import asyncio
import json
import os
import random
import sys
import time

from control_plane import COMMAND, PROGRAM, Plane, ask, row, submit_all

from podyard import AsyncClient
from podyard_layout.emulation import emulate
from podyard_proto import subjects
from podyard_proto.output import Progress, Row, Rows
from podyard_shared import bus
from podyard_shared.bus import bundle_store

#: About what an executor puts in one message when steps are fast.
BATCH = 1000
_PEAK = (
    "import sys, podyard.cli; code = podyard.cli.main(sys.argv[1:]);"
    "print(*[l.split()[1] for l in open('/proc/self/status') if 'VmHWM' in l], file=sys.stderr);"
    "sys.exit(code)"
)


async def podyard(plane, *words):
    """A whole command's seconds, Python's start included, its peak megabytes, and its output."""
    began = time.perf_counter()
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-c", _PEAK, *map(str, words), "--json"),
        env=os.environ | {"PODYARD_URL": plane.url},
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    out, errors = await process.communicate()
    if process.returncode:
        raise SystemExit(errors.decode())
    return time.perf_counter() - began, int(errors.split()[-1]) / 1000, json.loads(out)


def job_file(plane):
    (folder := plane.folder / "job").mkdir()
    (folder / "train.py").write_text(random.Random(0).randbytes(1_000_000).hex())
    (folder / "job.json").write_text(json.dumps(PROGRAM))
    return folder / "job.json"


def histories(steps, spike):
    noise = random.Random(0).random
    for first in range(1, steps + 1, BATCH):
        rows = [
            Row(
                s, time.time(), 1, {"loss": 99.0 if s == spike else 1 / s + noise(), "acc": noise()}
            )
            for s in range(first, min(first + BATCH, steps + 1))
        ]
        yield bus.encode(Rows(tuple(rows)))


async def write_histories(plane, client, ids, steps):
    """Each job gets a history with one spike, and then reports its last step."""
    batches, js = list(histories(steps, spike=steps // 3)), plane.client.jetstream(timeout=30)
    for job_id in ids:
        while not (status := await client.status(job_id)).workers:
            await asyncio.sleep(0.1)
        subject = subjects.output(status.workers[0].host, client.user, job_id, "metrics")
        for batch in batches:
            await js.publish(subject, batch)
    for job_id in ids:
        metrics = {"loss": random.random(), "acc": 0.5}
        progress = Progress(job_id, steps, steps, time.time(), 1, metrics, 1, 1, 0.01)
        await bus.send(plane.client, subjects.progress(client.user, job_id), progress)


async def sweep():
    async with Plane.running(emulate("v5e-256")) as plane:
        grid = [f"--sweep=params.{name}={','.join(map(str, range(10)))}" for name in "abc"]
        took, _, made = await podyard(plane, "submit", job_file(plane), *grid)
        info = await plane.client.jetstream().stream_info(
            subjects.BUNDLE_STREAM, f"{bundle_store.CHUNKS}.>"
        )
    uploads, jobs = len(info.state.subjects), len(set(made["job_ids"]))
    figure = f"{took:.1f} s, {uploads} upload"
    row(f"A sweep of {jobs:,}", "under 5 s, one upload", figure, took < 5 and uploads == 1)


async def compare(steps):
    async with Plane.running(emulate("v5p-1024")) as plane, AsyncClient(plane.url) as client:
        made = await client.sweep(job_file(plane), {"params.a": range(100)})
        await write_histories(plane, client, made.job_ids, steps)
        plot = "--plot", plane.folder / "curves.png"
        for what, flags in (("table", ()), ("plot, unread", plot), ("plot, read before", plot)):
            took, peak, rows = await podyard(plane, "compare", made.sweep, *flags)
            scheduler = plane.megabytes()["scheduler"]
            figure = f"{took:.1f} s; command {peak:.0f} MB, scheduler {scheduler:.0f} MB"
            row(f"`compare`, {len(rows)} jobs of {steps:,}: {what}", "under 3 s", figure, took < 3)


async def curve(steps=1_000_000):
    async with Plane.running(emulate("v5e-16")) as plane, AsyncClient(plane.url) as client:
        job_id = await client.submit(job_file(plane))
        await write_histories(plane, client, [job_id], steps)
        for what in ("unread", "read before"):
            began = time.perf_counter()
            found = await client.curve(job_id)
            took = time.perf_counter() - began
            has_spike = (steps // 3, 99.0) in zip(found.steps, found.values, strict=True)
            figure = f"{took:.3f} s, {len(found.steps)} points, spike kept: {has_spike}"
            row(f"A curve of {steps:,} steps, {what}", "under 2 s", figure, took < 2 and has_spike)


async def search(jobs=10_000):
    """Half of the jobs have ended, and the others run or wait."""
    async with Plane.running(emulate("v5e-256")) as plane:
        await submit_all(plane, [COMMAND] * (jobs // 2))
        while (await ask(plane.client, "search", {"states": ["pending"], "limit": 1}))["total"]:
            await asyncio.sleep(0.5)
        await submit_all(plane, [PROGRAM] * (jobs // 2))
        for options in ({"descending": True}, {"text": "learning_rate", "order": "state"}):
            began = time.perf_counter()
            async with AsyncClient(plane.url, user="admin") as client:
                page = await client.search(**options)
            took, size = time.perf_counter() - began, len(bus.encode(page))
            figure = f"{took:.2f} s, {size / 1000:.0f} kB, {len(page.rows)} of {page.total:,} rows"
            row(f"A search, {options}", "under 1 s and 1 MB", figure, took < 1 and size < 1e6)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {part.__name__: part for part in (sweep, curve, search)}
    parts["compare-short"] = lambda: compare(10_000)
    parts["compare"] = lambda: compare(100_000)
    parser.add_argument("--only", choices=parts, action="append")
    options = parser.parse_args()
    print("| Measure | Target | Measured | |\n|---|---|---|---|")
    for name in options.only or parts:
        asyncio.run(parts[name]())
