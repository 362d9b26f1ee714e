import contextlib

from podyard.cli.bulk_actions import only_job, steer_all
from podyard.cli.describe import print_status
from podyard.cli.options import Jobs, Json, MoreJobs, Url
from podyard.client import AsyncClient

#: Most jobs stop well within this. One that uses its whole grace is shown as still running.
PATIENCE_S = 3.0


async def command(job: Jobs, /, *more: MoreJobs, url: Url = None, json: Json = False) -> int:
    """Stop jobs for good. Their logs and checkpoints are kept."""
    async with AsyncClient(url) as client:
        if not (job_id := await only_job(client, [job, *more])):
            return await steer_all(client, "cancel", [job, *more], json)
        status = await client.cancel(job_id)
        with contextlib.suppress(TimeoutError):
            status = await client.wait(job_id, PATIENCE_S)
    print_status(status, json)
    return 0
