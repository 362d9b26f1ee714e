from podyard.cli.describe import metrics_line, run_time, steps_done
from podyard.cli.options import Json, Url
from podyard.cli.output import note, print_json, print_table
from podyard.client import AsyncClient
from podyard_proto.states import JobState


async def command(*, state: JobState | None = None, url: Url = None, json: Json = False) -> None:
    """List your jobs, oldest first.

    Parameters
    ----------
    state
        Only those in this state.
    """
    async with AsyncClient(url) as client:
        jobs = [job for job in await client.jobs() if state in (None, job.state)]
    if json:
        print_json(jobs)
        return
    if not jobs:
        note(f"No job is {state}." if state else "There are no jobs.")
        return
    print_table(
        ("job", "name", "state", "workers", "step", "metrics", "run time", "reason"),
        (
            (
                job.job_id,
                job.name,
                job.state,
                len(job.workers) or None,
                steps_done(job),
                metrics_line(dict(list(job.metrics.items())[:2])),
                run_time(job),
                job.reason.partition("\n")[0][:100],
            )
            for job in jobs
        ),
    )
