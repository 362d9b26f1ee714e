from podyard.cli.describe import print_order
from podyard.cli.options import JobId, Json, Url
from podyard.client import AsyncClient


async def command(job: JobId, /, *, url: Url = None, json: Json = False) -> None:
    """Put a paused job back in the queue."""
    async with AsyncClient(url) as client:
        status = await client.resume(job)
    print_order(status, json, "is running" if status.state == "running" else "is in the queue")
