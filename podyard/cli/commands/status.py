from pathlib import Path

from podyard.cli.describe import print_status
from podyard.cli.missing_files import note_left_out
from podyard.cli.options import JobId, Json, Url
from podyard.client import AsyncClient


async def command(job: JobId, /, *, url: Url = None, json: Json = False) -> None:
    """Show a job's state, progress and workers."""
    async with AsyncClient(url) as client:
        status = await client.status(job)
    print_status(status, json)
    note_left_out(status, Path.cwd())
