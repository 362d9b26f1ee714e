from podyard.cli.options import JobId, Json, Url
from podyard.cli.output import note, print_json, print_table
from podyard.client import AsyncClient
from podyard_proto.output import Partition

_SAMPLES_SHOWN = 4


async def command(job: JobId, /, *, url: Url = None, json: Json = False) -> None:
    """Show a running job's partitions: those of the batch in progress, and of the one before."""
    async with AsyncClient(url) as client:
        partitions = await client.partitions(job)
    if json:
        print_json(partitions)
    else:
        headers = "step", "partition", "state", "device", "took", "after", "samples"
        print_table(headers, map(_row, partitions))
        if not partitions:
            note("only a program that is taking steps has partitions")


def _row(partition: Partition) -> tuple[object, ...]:
    began, ended, samples = partition.started_at, partition.ended_at, partition.samples
    more = f" and {len(samples) - _SAMPLES_SHOWN} more" * (len(samples) > _SAMPLES_SHOWN)
    return (
        partition.step,
        partition.index,
        partition.state,
        partition.device,
        f"{(ended - began) * 1000:.1f} ms" if began and ended else "",
        " ".join(map(str, partition.depends_on)),
        " ".join(map(str, samples[:_SAMPLES_SHOWN])) + more,
    )
