"""What `cancel`, `pause` and `resume` do when they are given several jobs, or a sweep."""

from collections.abc import Sequence

from podyard.cli.output import FAILED, note, print_json, say
from podyard.client import AsyncClient
from podyard.client.many_jobs import Order
from podyard_proto.job_verbs import JobStatus
from podyard_shared.wording import counted


async def only_job(client: AsyncClient, jobs: Sequence[str]) -> str | None:
    """The job's id, if the words name exactly one job and no sweep."""
    found = await client.find(jobs[0]) if len(jobs) == 1 else None
    return found.job_ids[0] if found and not found.sweep else None


def effect(order: Order, status: JobStatus) -> str:
    if order == "resume":
        return "is running" if status.state == "running" else "is in the queue"
    if status.state in ("paused", "cancelled"):
        return f"is {status.state}"
    return "is stopping, to pause" if order == "pause" else "is stopping"


async def steer_all(client: AsyncClient, order: Order, jobs: Sequence[str], json: bool) -> int:
    statuses, refused, skipped = await client.steer(order, jobs)
    if json:
        print_json(statuses)
    else:
        untouched = {*refused, *skipped}
        for status in statuses:
            if status.job_id not in untouched:
                say(f"{status.job_id} {effect(order, status)}")
    if skipped:
        note(f"{counted(len(skipped), 'job')} had ended already.")
    for why in refused.values():
        note(f"podyard: {why}")
    return FAILED if refused else 0
