from podyard.cli.describe import print_status
from podyard.cli.options import JobId, Json, Url
from podyard.client import AsyncClient


async def command(job: JobId, /, *, url: Url = None, json: Json = False) -> None:
    """Stop a job for good. Its logs and checkpoints are kept."""
    async with AsyncClient(url) as client:
        print_status(await client.cancel(job), json)
