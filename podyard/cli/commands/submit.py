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
    url: Url = None,
    json: Json = False,
) -> None:
    """Queue a job, and print its id once it is stored.

    Parameters
    ----------
    request_id
        Any text of your own. Submitting with it again gives the same job, for 30 days.
    """
    spec = load_job(file, overrides=overrides or ())
    async with AsyncClient(url) as client:
        job_id = await client.submit(spec, request_id=request_id, ship=ship)
    if json:
        print_json({"job_id": job_id})
    else:
        say(job_id)
