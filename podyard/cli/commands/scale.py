from podyard.cli.describe import print_order
from podyard.cli.options import JobId, Json, Url
from podyard.client import AsyncClient
from podyard_shared.wording import counted


async def command(job: JobId, workers: int, /, *, url: Url = None, json: Json = False) -> None:
    """Set an elastic job's number of workers."""
    async with AsyncClient(url) as client:
        status = await client.scale(job, workers)
    when = " once there is room" * (workers > len(status.workers))
    print_order(status, json, f"will have {counted(workers, 'worker')}{when}")
