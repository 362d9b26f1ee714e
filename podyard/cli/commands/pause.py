from podyard.cli.describe import print_order
from podyard.cli.options import JobId, Json, Url
from podyard.client import AsyncClient


async def command(job: JobId, /, *, url: Url = None, json: Json = False) -> None:
    """Stop a job at the end of a step, and free its devices until it is resumed."""
    async with AsyncClient(url) as client:
        status = await client.pause(job)
    print_order(status, json, "is paused" if status.state == "paused" else "is stopping, to pause")
