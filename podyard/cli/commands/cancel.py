import contextlib

from podyard.cli.describe import print_status
from podyard.cli.options import JobId, Json, Url
from podyard.client import AsyncClient

#: Most jobs stop well within this. One that uses its whole grace is shown as still running.
PATIENCE_S = 3.0


async def command(job: JobId, /, *, url: Url = None, json: Json = False) -> None:
    """Stop a job for good. Its logs and checkpoints are kept."""
    async with AsyncClient(url) as client:
        status = await client.cancel(job)
        with contextlib.suppress(TimeoutError):
            status = await client.wait(job, PATIENCE_S)
    print_status(status, json)
