from typing import Annotated

from cyclopts import Parameter

from podyard import sweeps
from podyard.cli.describe import print_estimate
from podyard.cli.job_source import job_source, with_workers
from podyard.cli.options import (
    AfterDashes,
    JobWords,
    Json,
    Overrides,
    RequestId,
    Ship,
    Url,
    Workers,
)
from podyard.cli.output import note, print_json, say
from podyard.client import AsyncClient
from podyard.job_file import load_job
from podyard_shared.wording import counted


async def command(
    *job: JobWords,
    workers: Workers = None,
    overrides: Overrides = None,
    sweep: Annotated[list[str] | None, Parameter(json_list=False)] = None,
    request_id: RequestId = None,
    ship: Ship = True,
    dry_run: Annotated[bool, Parameter(negative=(), show_default=False)] = False,
    url: Url = None,
    json: Json = False,
    after_dashes: AfterDashes = (),
) -> None:
    """Queue a job or a sweep of them, and print its id once it is stored.

    Parameters
    ----------
    sweep
        One job for each value, as in params.lr=0.1,0.01. Repeat it for every combination.
    dry_run
        Submit nothing, and say when the job would start.
    """
    source, overrides = job_source("submit", job, after_dashes), with_workers(overrides, workers)
    if sweep and not dry_run:
        async with AsyncClient(url) as client:
            found = await client.sweep(source, sweep, overrides, request_id, ship=ship)
        if json:
            print_json({"sweep": found.sweep, "job_ids": found.job_ids})
        else:
            note(f"Submitted a sweep of {counted(len(found.job_ids), 'job')}.")
            say(str(found.sweep))
        return

    if sweep:
        spec, *others = sweeps.combinations(source, sweeps.read_grid(sweep), overrides)
        note(f"The sweep would have {counted(1 + len(others), 'job')}. This is for the first.")
    else:
        spec = load_job(source, overrides=overrides)
    async with AsyncClient(url) as client:
        if dry_run:
            print_estimate(await client.estimate(spec), json)
            return
        job_id = await client.submit(spec, request_id=request_id, ship=ship)
    if json:
        print_json({"job_id": job_id})
    else:
        say(job_id)
