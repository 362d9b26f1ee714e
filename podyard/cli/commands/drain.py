from podyard.cli.describe import print_host
from podyard.cli.options import Json, Url
from podyard.client import AsyncClient


async def command(host: str, /, *, url: Url = None, json: Json = False) -> None:
    """Move the jobs off a host, and give it no more."""
    async with AsyncClient(url) as client:
        print_host(await client.drain(host), json)
