from typing import Annotated

from cyclopts import Parameter

from podyard.cli.job_source import with_workers
from podyard.cli.options import JobId, Json, Overrides, RequestId, Url, Workers
from podyard.cli.output import note, print_json, say
from podyard.client import AsyncClient


async def command(
    job: JobId,
    /,
    *,
    workers: Workers = None,
    overrides: Overrides = None,
    resume: Annotated[bool, Parameter(negative=(), show_default=False)] = False,
    request_id: RequestId = None,
    url: Url = None,
    json: Json = False,
) -> None:
    """Queue a job's code and spec again, as the cluster has them, and print the new id.

    Parameters
    ----------
    resume
        Go on from its last checkpoint.
    """
    async with AsyncClient(url) as client:
        old = await client.spec(old_id := await client.resolve(job))
        job_id = await client.rerun(
            old_id, with_workers(overrides, workers), request_id, resume=resume
        )
        folder = old.checkpoint.dir if old.command and not resume else None
        if folder and (await client.spec(job_id)).checkpoint.dir == folder:
            note(f"warning: it will find what {old_id} left in its checkpoint.dir, {folder}")
    if json:
        print_json({"job_id": job_id})
    else:
        say(job_id)
