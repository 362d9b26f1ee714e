from pathlib import Path

from podyard.cli.describe import exit_code, print_status
from podyard.cli.missing_files import note_left_out
from podyard.cli.options import Jobs, Json, Url
from podyard.cli.output import print_json, say
from podyard.client import AsyncClient
from podyard_proto.parsing import parse_duration


async def command(
    job: Jobs, /, *more: str, timeout: str | None = None, url: Url = None, json: Json = False
) -> int:
    """Wait for jobs to end. Exits with 0 only if they all completed.

    Parameters
    ----------
    more
        More jobs or sweeps; --json then prints a list.
    timeout
        Give up after this long, such as 90s or 1h30m, and exit with 124. The jobs go on.
    """
    seconds = None if timeout is None else parse_duration(timeout)
    async with AsyncClient(url) as client:
        waited = await (client.wait([job, *more], seconds) if more else client.wait(job, seconds))
    statuses = waited if isinstance(waited, list) else [waited]
    if json:
        print_json(waited)
    else:
        for index, status in enumerate(statuses):
            if index:
                say("")
            print_status(status, json=False)
    for status in statuses:
        note_left_out(status, Path.cwd())
    return exit_code(*statuses)
