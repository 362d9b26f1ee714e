from podyard.cli.describe import log_line
from podyard.cli.options import Follow, JobId, Json, Url
from podyard.cli.output import print_json, say
from podyard.client import AsyncClient


async def command(
    job: JobId,
    /,
    *,
    follow: Follow = False,
    rank: int | None = None,
    url: Url = None,
    json: Json = False,
) -> None:
    """Print what a job's workers printed, also after it has ended.

    Parameters
    ----------
    rank
        Only this worker's lines.
    """
    async with AsyncClient(url) as client:
        lines = (line async for line in client.logs(job, follow) if rank in (None, line.rank))
        if json and not follow:
            print_json([line async for line in lines])
        async for line in lines:
            if json:
                print_json(line)
            else:
                say(log_line(line))
