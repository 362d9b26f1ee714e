from podyard.cli.describe import print_status
from podyard.cli.options import JobId, Json, Url
from podyard.client import AsyncClient


async def command(job: JobId, /, *, url: Url = None, json: Json = False) -> None:
    """Show a job's state, progress and workers."""
    async with AsyncClient(url) as client:
        print_status(await client.status(job), json)
