from podyard.cli.bulk_actions import effect, only_job, steer_all
from podyard.cli.describe import print_order
from podyard.cli.options import Jobs, Json, MoreJobs, Url
from podyard.client import AsyncClient


async def command(job: Jobs, /, *more: MoreJobs, url: Url = None, json: Json = False) -> int:
    """Stop jobs at the end of a step, and free their devices until they are resumed."""
    async with AsyncClient(url) as client:
        if not (job_id := await only_job(client, [job, *more])):
            return await steer_all(client, "pause", [job, *more], json)
        status = await client.pause(job_id)
    print_order(status, json, effect("pause", status))
    return 0
