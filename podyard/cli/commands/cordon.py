from podyard.cli.describe import print_host
from podyard.cli.options import Json, Url
from podyard.client import AsyncClient


async def command(
    host: str,
    /,
    *,
    wait: bool = False,
    timeout: str | None = None,
    url: Url = None,
    json: Json = False,
) -> None:
    """Give a host no new jobs, while those on it finish.

    Parameters
    ----------
    wait
        Return once the host is empty.
    timeout
        Wait for at most this long, such as 90s or 1h30m, and then exit with 124.
    """
    async with AsyncClient(url) as client:
        print_host(await client.cordon(host, wait or timeout is not None, timeout), json)
