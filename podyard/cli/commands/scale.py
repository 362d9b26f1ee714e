from podyard.cli.describe import print_status
from podyard.cli.options import JobId, Json, Url
from podyard.client import AsyncClient


async def command(job: JobId, workers: int, /, *, url: Url = None, json: Json = False) -> None:
    """Set an elastic job's number of workers."""
    async with AsyncClient(url) as client:
        print_status(await client.scale(job, workers), json)
