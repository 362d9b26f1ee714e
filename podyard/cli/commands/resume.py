from podyard.cli.describe import print_status
from podyard.cli.options import JobId, Json, Url
from podyard.client import AsyncClient


async def command(job: JobId, /, *, url: Url = None, json: Json = False) -> None:
    """Put a paused job back in the queue."""
    async with AsyncClient(url) as client:
        print_status(await client.resume(job), json)
