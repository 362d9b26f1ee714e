from podyard.cli.options import Json, Url
from podyard.cli.output import print_json, print_table
from podyard.client import AsyncClient
from podyard_proto.job_verbs import QueueList, Queues
from podyard_proto.parsing import format_duration


async def command(*, url: Url = None, json: Json = False) -> None:
    """Show each queue's depth, mean wait and devices, and when a slot will next be free."""
    async with AsyncClient(url) as client:
        queues = (await client.request("queue", Queues(), QueueList)).queues
    if json:
        print_json(queues)
        return
    headers = "queue,strategy,depth,running,mean wait,holds,free,total,utilisation,next slot"
    print_table(
        headers.split(","),
        (
            (
                queue.name,
                queue.strategy,
                queue.queue_depth,
                queue.running,
                format_duration(queue.avg_wait_s),
                f"{queue.used_devices:g}" + ("" if queue.quota is None else f" of {queue.quota}"),
                queue.available_devices,
                queue.total_devices,
                f"{queue.utilization:.0%}",
                "unknown" if queue.eta_s is None else _when(queue.eta_s),
            )
            for queue in queues
        ),
    )


def _when(seconds: float) -> str:
    return f"in {format_duration(seconds)}" if seconds else "now"
