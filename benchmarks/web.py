"""`podyard web` in Chromium: many jobs, a long curve, a long log, and a change of state.

The cluster is that of many_runs.py: real services and NATS, and simulated hosts. Each time runs
from the start of the navigation until the browser has painted the thing that is named.
"""

import argparse
import asyncio
import contextlib
import json
import os
import shutil
import statistics
import sys
import time

from control_plane import COMMAND, PROGRAM, Plane, ask, row, submit_all
from many_runs import job_file, write_histories
from playwright.async_api import async_playwright

from podyard import AsyncClient
from podyard_layout.emulation import emulate
from podyard_proto import subjects
from podyard_proto.output import Line, Lines
from podyard_shared import bus

FLAGS = "gpu", "quic", "background-networking", "component-update", "sync"
#: About what an executor puts in one message when a job prints fast.
LINES = 1000
SERIES = "getElement(document.querySelector('.chart')).chart?.getOption()?.series[0].data"


class Tab:
    """A browser's tab on a fresh `podyard web`, with an empty cache."""

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, browser, plane):
        tab = cls()
        server = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "podyard", "web", "--no-browser", "--json"),
            env=os.environ | {"PODYARD_URL": plane.url, "PODYARD_USER": "admin"},
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
        )
        try:
            tab.origin, tab.token = json.loads(await server.stdout.readline())["url"].split("/?")
            tab.page = await browser.new_page()
            tab.page.set_default_timeout(60_000)
            yield tab
            await tab.page.close()
        finally:
            server.terminate()
            await server.wait()

    async def time(self, action, condition):
        began = time.perf_counter()
        await action
        await self.page.wait_for_function(f"() => {{ try {{ return {condition} }} catch {{}} }}")
        await self.page.evaluate("new Promise(requestAnimationFrame)")
        return time.perf_counter() - began

    async def load(self, path, condition):
        await self.page.goto("about:blank")
        going = self.page.goto(f"{self.origin}{path}&{self.token}", wait_until="commit")
        return await self.time(going, condition)


def shows(selector, text=""):
    found = f"[...document.querySelectorAll({selector!r})]"
    return f"{found}.some(one => one.textContent.includes({text!r}))"


async def jobs(browser, count):
    """Half of the jobs have ended, and the others run or wait."""
    async with Plane.running(emulate("v5e-256")) as plane, Tab.open(browser, plane) as tab:
        await submit_all(plane, [COMMAND] * (count // 2))
        while (await ask(plane.client, "search", {"states": ["pending"], "limit": 1}))["total"]:
            await asyncio.sleep(0.5)
        await submit_all(plane, [PROGRAM] * (count // 2))
        frames = []
        tab.page.on("websocket", lambda socket: socket.on("framereceived", frames.append))
        for what in ("empty cache", "again"):
            frames.clear()
            took = await tab.load("/?", shows("tr.item"))
            sent = "performance.getEntries().reduce((sum, one) => sum + (one.transferSize ?? 0), 0)"
            size = await tab.page.evaluate(sent) + sum(map(len, frames))
            figure, is_met = f"{took:.2f} s, {size / 1000:.0f} kB", took < 1 and size < 1e6
            row(f"{count:,} jobs, to first rows: {what}", "under 1 s and 1 MB", figure, is_met)

        waits = []
        page = await ask(plane.client, "search", {"descending": True, "limit": 10})
        for listed in page["rows"]:
            await asyncio.sleep(0.77)
            cancel = ask(plane.client, "cancel", {"job_id": (job_id := listed["job"]["job_id"])})
            waits.append(await tab.time(cancel, shows("tr:has(.pill.cancelled)", job_id)))
        figure = f"median {statistics.median(waits):.2f} s, worst {max(waits):.2f} s"
        row("From a cancel to the screen, 10 times", "under 1 s", figure, max(waits) < 1)


async def long_job(browser, count):
    async with (
        Plane.running(emulate("v5e-16")) as plane,
        AsyncClient(plane.url) as client,
        Tab.open(browser, plane) as tab,
    ):
        job_id = await client.submit(job_file(plane))
        await write_histories(plane, client, [job_id], count)
        # The scheduler starts to read a running job's history ahead, so it is measured at once.
        whole = f"{SERIES}.at(-1)[0] == {count} && {SERIES}.some(point => point[1] == 99)"
        for what in ("unread, empty cache", "read before"):
            took = await tab.load(f"/jobs/{job_id}?", whole)
            row(f"A curve of {count:,} steps: {what}", "under 2 s", f"{took:.2f} s", took < 2)

        await tab.page.goto("about:blank")
        host = (await client.status(job_id)).workers[0].host
        subject = subjects.output(host, client.user, job_id, "lines")
        for first in range(0, count, LINES):
            texts = (f"step {n}: loss 0.1234, 41,000 tokens/s" for n in range(first, first + LINES))
            lines = tuple(Line(time.time(), host, 0, 1, "stdout", text) for text in texts)
            await plane.client.jetstream(timeout=30).publish(subject, bus.encode(Lines(lines)))
        took = await tab.load(f"/jobs/{job_id}?tab=logs", shows(".line", f"step {count - 1}:"))
        row(f"A log of {count:,} lines opens", "under 1 s", f"{took:.2f} s", took < 1)
        earlier = tab.page.get_by_role("button", name="Earlier lines").click()
        took = await tab.time(earlier, shows(".line", f"step {count - 400}:"))
        row("Its earlier lines", "responsive", f"{took:.2f} s")
        search = tab.page.get_by_label("Search the whole log").fill("step 5:")
        took = await tab.time(search, shows(".line", "step 5:"))
        row("A search of all of it, for its sixth line", "responsive", f"{took:.2f} s")


async def main(options):
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--no-first-run", *(f"--disable-{flag}" for flag in FLAGS)],
        )
        print("| Measure | Target | Measured | |\n|---|---|---|---|")
        if options.jobs:
            await jobs(browser, options.jobs)
        if options.steps:
            await long_job(browser, options.steps)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000, help="0 skips this part")
    parser.add_argument("--steps", type=int, default=1_000_000, help="and lines; 0 skips this part")
    asyncio.run(main(parser.parse_args()))
