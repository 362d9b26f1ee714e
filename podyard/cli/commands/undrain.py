from podyard.cli.describe import print_host
from podyard.cli.options import Json, Url
from podyard.client import AsyncClient


async def command(host: str, /, *, url: Url = None, json: Json = False) -> None:
    """Let a cordoned, drained or quarantined host take jobs again."""
    async with AsyncClient(url) as client:
        print_host(await client.undrain(host), json)
