from collections import defaultdict
from typing import Annotated, Any

from cyclopts import Parameter

from podyard.cli.describe import metrics_line, run_time, steps_done
from podyard.cli.options import Json, Url
from podyard.cli.output import note, print_json, print_table
from podyard.client import AsyncClient
from podyard.comparing import differences, written
from podyard_proto.job_verbs import JobStatus
from podyard_proto.parsing import InvalidInput
from podyard_proto.search_verbs import Listed, SweepSummary
from podyard_proto.states import JobState
from podyard_shared.wording import counted

_HEADERS = ("job", "name", "user", "state", "workers", "step", "params", "metrics", "run time")
_PARAMS_CHARS = 80


async def command(
    *,
    state: JobState | None = None,
    name: str | None = None,
    label: Annotated[list[str] | None, Parameter(json_list=False)] = None,
    sweep: str | None = None,
    user: str | None = None,
    expand: Annotated[bool, Parameter(alias="--all", negative=(), show_default=False)] = False,
    url: Url = None,
    json: Json = False,
) -> None:
    """List your jobs, oldest first. A sweep is one row.

    Parameters
    ----------
    state
        Only those in this state.
    name
        Only those of this name, in which * stands for any text.
    label
        Only those with this label, as KEY=VALUE or just KEY. May be repeated.
    sweep
        Only the jobs of this sweep, each in its own row.
    user
        Only this user's. An admin sees everybody's jobs.
    expand
        A row for each job of a sweep too; --json always has every job.
    """
    labels = {k: v if equals else None for k, equals, v in (t.partition("=") for t in label or ())}
    given = {"states": state and (state,), "name": name, "labels": labels, "user": user}
    filters: dict[str, Any] = {key: value for key, value in given.items() if value}
    async with AsyncClient(url) as client:
        if sweep:
            filters["sweep"] = (await client.find(sweep)).sweep
            if not filters["sweep"]:
                raise InvalidInput(f"--sweep: {sweep} is a job, and not a sweep")
        if json and filters.keys() <= {"states"}:
            # This reads the whole archive, where a search stops at its limit.
            print_json([job for job in await client.jobs() if state in (None, job.state)])
            return
        fold = not (json or expand or sweep)
        rows = [row async for row in client.search_all(fold=fold, **filters)]
    if json:
        print_json([row.job for row in rows])
    elif rows:
        _print(rows)
    elif filters.keys() - {"states"}:
        note("No job matches.")
    else:
        note(f"No job is {state}." if state else "There are no jobs.")


def _print(rows: list[Listed]) -> None:
    # Jobs of different names have different params anyway.
    alike: dict[str, list[JobStatus]] = defaultdict(list)
    for row in rows:
        if not row.folded:
            alike[row.job.sweep or row.job.name].append(row.job)
    differing = {
        job.job_id: differs
        for jobs in alike.values()
        for job, differs in zip(jobs, differences(jobs), strict=True)
    }
    cells = [
        _sweep_cells(row.job, row.folded)
        if row.folded
        else _cells(row.job, differing[row.job.job_id])
        for row in rows
    ]
    # These columns are shown only where they tell rows apart.
    shown = {
        "user": len({row["user"] for row in cells}) > 1,
        "params": any(row["params"] for row in cells),
    }
    headers = [header for header in (*_HEADERS, "reason") if shown.get(header, True)]
    print_table(headers, ([row.get(header) for header in headers] for row in cells))


def _cells(job: JobStatus, differs: dict[str, Any]) -> dict[str, object]:
    loss_first = sorted(job.metrics.items(), key=lambda item: item[0] != "loss")
    return {
        "job": job.job_id,
        "name": job.name,
        "user": job.user,
        "state": job.state,
        "workers": len(job.workers) or None,
        "step": steps_done(job),
        "params": " ".join(f"{k}={written(v)}" for k, v in differs.items())[:_PARAMS_CHARS],
        "metrics": metrics_line(dict(loss_first[:2])),
        "run time": run_time(job),
        "reason": job.reason.partition("\n")[0][:100],
    }


def _sweep_cells(first: JobStatus, sweep: SweepSummary) -> dict[str, object]:
    loss = sweep.lowest_loss
    return {
        "job": first.sweep,
        "name": first.name,
        "user": first.user,
        "state": ", ".join(f"{count} {state}" for state, count in sweep.states.items()),
        "params": " ".join(field.removeprefix("params.") for field in first.swept)[:_PARAMS_CHARS],
        "metrics": "" if loss is None else f"lowest loss {loss:.4g}",
        "reason": f"a sweep of {counted(sum(sweep.states.values()), 'job')}",
    }
