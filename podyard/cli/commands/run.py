import asyncio
import contextlib
import signal
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from podyard.cli.describe import exit_code, print_outputs
from podyard.cli.job_source import job_source, with_workers
from podyard.cli.missing_files import note_left_out
from podyard.cli.options import AfterDashes, JobWords, Json, Overrides, Ship, Url, Workers
from podyard.cli.output import INTERRUPTED, note
from podyard.cli.progress_display import follow, print_outcome
from podyard.client import AsyncClient
from podyard.client.address import find_url
from podyard.errors import PodyardError
from podyard.job_file import files_of, load_job
from podyard.local.cluster import LocalCluster
from podyard.local.temporary import cluster_for
from podyard_proto.job import JobSpec
from podyard_proto.states import ENDED
from podyard_shared import bus

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def command(
    *job: JobWords,
    workers: Workers = None,
    overrides: Overrides = None,
    ship: Ship = True,
    here: Annotated[bool, Parameter(negative=(), show_default=False)] = False,
    url: Url = None,
    json: Json = False,
    after_dashes: AfterDashes = (),
) -> int:
    """Submit a job and follow it to its end. Ctrl-C cancels it.

    With no cluster, it starts a temporary one on this machine.

    Parameters
    ----------
    here
        Run it in this process, on this machine's devices, with no cluster: breakpoint() works.
    """
    source = job_source("run", job, after_dashes)
    spec = load_job(source, overrides=with_workers(overrides, workers))
    if here:
        from podyard.cli.here import run_here

        return run_here(spec, json)

    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    if url := find_url(url):
        return asyncio.run(_run(url, spec, ship, json))

    if ship:
        files_of(spec)  # A folder that cannot be shipped is refused before anything starts.
    shape, spec = cluster_for(spec)
    note(f"No cluster is running, so this job gets a temporary one: {shape.describe()}.")
    with LocalCluster.temporary(shape) as ready:
        try:
            return asyncio.run(_run(ready.url, spec, ship, json, is_temporary=True))
        finally:
            for number in STOP_SIGNALS:  # The clean-up is quick, and must be finished.
                signal.signal(number, signal.SIG_IGN)


async def _run(
    url: str, spec: JobSpec, ship: bool, json: bool, *, is_temporary: bool = False
) -> int:
    interrupts: asyncio.Queue[None] = asyncio.Queue()
    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, interrupts.put_nowait, None)
    interrupted = False

    async def submit_and_follow() -> int:
        # Ctrl-C does not cut this short, or a job might be stored that nobody cancels.
        submitted.set_result(job_id := await client.submit(spec, ship=ship))
        note(f"Submitted {job_id} ({spec.name}).")
        status = await follow(client, job_id, sys.stderr if json else sys.stdout)
        print_outcome(status, json)
        if not json:
            print_outputs(status, is_temporary=is_temporary)
        if ship:
            note_left_out(status, Path(spec.workdir or "."))
        return INTERRUPTED if interrupted and status.state == "cancelled" else exit_code(status)

    async def cancel() -> None:
        job_id = await submitted
        if (await client.status(job_id)).state not in ENDED:
            with contextlib.suppress(PodyardError):  # It may end by itself at this very moment.
                await client.cancel(job_id)

    async def obey_interrupts() -> None:
        nonlocal interrupted
        await interrupts.get()
        interrupted = True
        note("Cancelling the job. Press Ctrl-C again to stop waiting.")
        tasks.append(asyncio.create_task(cancel()))
        await interrupts.get()

    submitted: asyncio.Future[str] = asyncio.get_running_loop().create_future()
    async with AsyncClient(url) as client:
        work = asyncio.create_task(submit_and_follow())
        tasks: list[asyncio.Task[object]] = [work, asyncio.create_task(obey_interrupts())]
        try:
            await asyncio.wait(tasks, return_when="FIRST_COMPLETED")
            return work.result() if work.done() else INTERRUPTED
        finally:
            await bus.cancel(*tasks)
