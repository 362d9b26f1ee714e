from podyard.cli.describe import print_host
from podyard.cli.options import Json, Url
from podyard.cli.output import note
from podyard.client import AsyncClient
from podyard_proto.parsing import parse_duration


async def command(
    host: str,
    /,
    *,
    wait: bool = False,
    timeout: str | None = None,
    url: Url = None,
    json: Json = False,
) -> None:
    """Move the jobs off a host, and give it no more.

    Parameters
    ----------
    wait
        Return once the host is empty.
    timeout
        Wait for at most this long, such as 90s or 1h30m, and then exit with 124.
    """
    seconds = None if timeout is None else parse_duration(timeout)
    async with AsyncClient(url) as client:
        status = await client.drain(host)
        for job_id in status.not_resumable:
            note(f"warning: {job_id} is a command that is not `resumable`, so it starts over")
        if wait or seconds is not None:
            status = await client.drain(host, wait=True, timeout=seconds)
    print_host(status, json)
