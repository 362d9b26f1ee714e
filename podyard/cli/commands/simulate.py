import asyncio
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal, get_args

from cyclopts import Parameter
from msgspec.structs import replace

from podyard import plotting
from podyard.cli.options import Json, Url
from podyard.cli.output import console, note, print_json, print_table
from podyard_proto.job_verbs import JobStatus
from podyard_proto.parsing import InvalidInput, parse, parse_duration
from podyard_shared.settings.cluster import load_settings
from podyard_shared.settings.scheduling import SchedulingSettings, Strategy
from podyard_shared.wording import counted

Switch = Annotated[bool, Parameter(negative=(), show_default=False)]


def command(
    trace: Path | None = None,
    *,
    devices: int | None = None,
    pod: str | None = None,
    pods: int = 1,
    strategy: Annotated[list[str] | None, Parameter(json_list=False)] = None,
    backfill: bool | None = None,
    runtimes: Literal["known", "hidden"] = "known",
    restart_cost: str = "0",
    defrag: bool | None = None,
    config: Path | None = None,
    faults: Path | None = None,
    history: Switch = False,
    eta: Switch = False,
    jobs_out: Path | None = None,
    plot: Path | None = None,
    url: Url = None,
    json: Json = False,
) -> None:
    """Replay a trace through the real scheduler and layout, to try a policy before switching.

    Parameters
    ----------
    trace
        A CSV or Standard Workload Format file, or the saved output of `sacct --parsable2` or
        `podyard jobs --json`.
    devices
        A flat pool of this many devices.
    pod
        Pods of this kind, such as v5e-256. Sizes are rounded up to legal shapes.
    pods
        How many such pods.
    strategy
        fifo (the default), priority, sjf, round_robin or least_served. Give several, or "all",
        to compare them.
    backfill
        Let later jobs start where they delay no earlier one. On by default.
    runtimes
        With "hidden", the scheduler learns a job's run time only when it ends.
    restart_cost
        The time that a job loses by each preemption, move or lost host.
    defrag
        Move running jobs to open a slice for a waiting one. On by default.
    config
        A cluster's config file, for its queues and policies. Flags override it.
    faults
        A CSV of node,start_s,end_s: when nodes are down.
    history
        Replay the cluster's own ended jobs, in place of a trace.
    eta
        Forecast each job's wait at submission, and score the forecasts.
    jobs_out
        Write each job's start and finish to this CSV file.
    plot
        Draw waits and utilisation in this PNG, SVG or PDF file.
    """
    from podyard import simulator
    from podyard.simulator import plots

    pool = simulator.Pool(devices, pod, pods)
    cost = parse_duration(restart_cost)
    settings = load_settings(config)
    optimize = settings.layout.optimize if defrag is None else defrag
    settings = replace(
        settings,
        layout=replace(settings.layout, optimize=optimize, move_cost=cost),
        backfill=settings.backfill if backfill is None else backfill,
        queues={
            name: replace(
                queue,
                strategy=None if strategy else queue.strategy,
                backfill=queue.backfill if backfill is None else None,
            )
            for name, queue in settings.queues.items()
        },
    )
    policies = {
        name: replace(settings, strategy=name)
        for name in _strategies(strategy or [settings.strategy])
    }
    if (trace is not None) == history:
        raise InvalidInput("give either a trace file or --history")
    if jobs_out and len(policies) > 1:
        raise InvalidInput("--jobs-out takes one strategy at a time")
    for output in filter(None, (jobs_out, plot)):
        if output.is_dir() or not output.absolute().parent.is_dir():
            raise InvalidInput(f"{output}: no file can be written there")
        if any(output.resolve() == source.resolve() for source in (trace, faults) if source):
            raise InvalidInput(f"{output}: that would overwrite the trace")
    if plot:
        plotting.check(plot)
    skipped = simulator.Skipped()
    if trace:
        jobs = simulator.read_trace(trace, skipped)
    else:
        jobs = simulator.from_history(asyncio.run(_jobs(url)))
    if skipped.total:
        note(f"Skipped {counted(skipped.total, 'record')}: {skipped.describe()}.")
    if not jobs:
        raise InvalidInput("no job of this cluster has run and ended yet")
    outages = simulator.read_faults(faults) if faults else ()

    results: dict[str, simulator.Result] = {}
    for name, policy in policies.items():
        with _progress(name, len(jobs)) as advance:
            results[name] = simulator.simulate(
                jobs,
                pool,
                policy,
                faults=outages,
                runtimes_known=runtimes == "known",
                restart_cost=cost,
                eta=eta,
                on_progress=advance,
            )
        if jobs_out:
            results[name].write_jobs(jobs_out)
    if plot:
        plots.draw(results, plot)
    counts = {"skipped_records": skipped.total} if skipped.total else {}
    summaries = {name: result.summary() | counts for name, result in results.items()}
    if json:
        rows = [{"strategy": name, **summary} for name, summary in summaries.items()]
        print_json(rows if len(rows) > 1 else rows[0])
        return
    figures = next(iter(summaries.values()))
    print_table(
        ("measure", *summaries),
        ((key, *(_shown(key, summary[key]) for summary in summaries.values())) for key in figures),
    )


def _strategies(words: list[str]) -> list[Strategy]:
    names = [name for word in words for name in word.split(",")]
    if names == ["all"]:
        return list(get_args(Strategy))
    return [parse(SchedulingSettings, {"strategy": name}).strategy for name in names]


async def _jobs(url: str | None) -> Sequence[JobStatus]:
    from podyard.client import AsyncClient

    async with AsyncClient(url) as client:
        return await client.jobs()


@contextmanager
def _progress(name: str, total: int) -> Iterator[Callable[[int], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console(stderr=True), transient=True) as bar:
        task = bar.add_task(name, total=total)
        yield lambda ended: bar.update(task, completed=ended)


def _shown(key: str, value: float) -> str:
    if key.endswith("_s"):
        return f"{value:.1f}"
    return str(value) if isinstance(value, int) else f"{value:.3f}"
