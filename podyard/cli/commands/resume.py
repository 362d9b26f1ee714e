from podyard.cli.bulk_actions import effect, only_job, steer_all
from podyard.cli.describe import print_order
from podyard.cli.options import Jobs, Json, MoreJobs, Url
from podyard.client import AsyncClient


async def command(job: Jobs, /, *more: MoreJobs, url: Url = None, json: Json = False) -> int:
    """Put paused jobs back in the queue."""
    async with AsyncClient(url) as client:
        if not (job_id := await only_job(client, [job, *more])):
            return await steer_all(client, "resume", [job, *more], json)
        status = await client.resume(job_id)
    print_order(status, json, effect("resume", status))
    return 0
