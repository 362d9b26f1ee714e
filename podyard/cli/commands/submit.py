from typing import Annotated

from cyclopts import Parameter

from podyard.cli.describe import print_estimate
from podyard.cli.options import JobFile, Json, Overrides, Ship, Url
from podyard.cli.output import print_json, say
from podyard.client import AsyncClient
from podyard.job_file import load_job


async def command(
    file: JobFile,
    /,
    *,
    overrides: Overrides = None,
    request_id: str | None = None,
    ship: Ship = True,
    dry_run: Annotated[bool, Parameter(negative=(), show_default=False)] = False,
    url: Url = None,
    json: Json = False,
) -> None:
    """Queue a job, and print its id once it is stored.

    Parameters
    ----------
    request_id
        Any text of your own. Submitting with it again gives the same job, for 30 days.
    dry_run
        Submit nothing, and say when the job would start.
    """
    spec = load_job(file, overrides=overrides or ())
    async with AsyncClient(url) as client:
        if dry_run:
            print_estimate(await client.estimate(spec), json)
            return
        job_id = await client.submit(spec, request_id=request_id, ship=ship)
    if json:
        print_json({"job_id": job_id})
    else:
        say(job_id)
