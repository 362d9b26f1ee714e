from podyard.cli.describe import print_host
from podyard.cli.options import Json, Url
from podyard.cli.output import note
from podyard.client import AsyncClient


async def command(host: str, /, *, url: Url = None, json: Json = False) -> None:
    """Move the jobs off a host, and give it no more."""
    async with AsyncClient(url) as client:
        status = await client.drain(host)
    print_host(status, json)
    for job_id in status.not_resumable:
        note(f"warning: {job_id} is a command that is not `resumable`, so it starts over")
