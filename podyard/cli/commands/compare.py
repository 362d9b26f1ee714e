import csv as csv_format
import sys
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from podyard import plotting
from podyard.cli.options import Jobs, Json, MoreJobs, Url
from podyard.cli.output import note, print_json, print_table
from podyard.client import AsyncClient, many_jobs
from podyard.comparing import Mode, usual_mode, written
from podyard_proto.parsing import InvalidInput
from podyard_proto.search_verbs import Curve
from podyard_shared.printable import cell

Row = dict[str, Any]

#: A table has so many metrics, and so many characters of a param. CSV and JSON have them all.
_METRICS_SHOWN = 4
_VALUE_CHARS = 40
#: A plot has the curves of so many jobs, of which the best have a colour and a label.
_CURVES = 100
_LABELLED = 10
_POINTS = 600


async def command(
    job: Jobs,
    /,
    *more: MoreJobs,
    metric: str | None = None,
    mode: Mode | None = None,
    plot: Path | None = None,
    csv: Annotated[bool, Parameter(negative=(), show_default=False, help="Print CSV.")] = False,
    url: Url = None,
    json: Json = False,
) -> None:
    """Rank jobs by a metric's last value, with the params in which they differ.

    Parameters
    ----------
    metric
        What to rank by and plot; by default the loss.
    mode
        Whether the lowest or the highest is best; by default the lowest, but for names such as
        accuracy or reward.
    plot
        Also draw the curves, to a .png, .svg or .pdf file.
    """
    if csv and json:
        raise InvalidInput("give --csv or --json, not both")
    if plot:
        plotting.check(plot)
    async with AsyncClient(url) as client:
        rows = await client.compare([job, *more], metric, mode)
        by = rows[0]["ranked_by"]
        if len(rows) == 1 and (sweep := (await client.status(rows[0]["job_id"])).sweep):
            note(f"This job is of a sweep: `podyard compare {sweep}` ranks all of it.")
        if plot:
            ids = [row["job_id"] for row in rows[:_CURVES]]
            curves = await many_jobs.each(lambda i: client.curve(i, by, _POINTS), ids, at_once=2)
    if json:
        print_json(rows)
    elif csv:
        _print_csv(rows, by)
    else:
        _print_table(rows, by)
        best = "lowest" if (mode or usual_mode(by)) == "min" else "highest"
        has_any = any(by in row["metrics"] for row in rows)
        note(f"The {best} {by} is first." if has_any else f"No job has reported {by} yet.")
    if plot:
        _draw(rows, curves, by, plot)


def _columns(rows: list[Row], by: str) -> tuple[list[str], list[str]]:
    params = dict.fromkeys(name for row in rows for name in row["differs"])
    metrics = dict.fromkeys([by, *(name for row in rows for name in row["metrics"])])
    return list(params), list(metrics)


def _print_table(rows: list[Row], by: str) -> None:
    def number(metrics: dict[str, float | None], name: str) -> str:
        value = metrics.get(name)
        return f"{value:.5g}" if value is not None else "not finite" * (name in metrics)

    params, metrics = _columns(rows, by)
    metrics = metrics[:_METRICS_SHOWN]
    print_table(
        ("job", "name", "state", "step", *params, *metrics),
        (
            (
                *(row[field] for field in ("job_id", "name", "state", "step")),
                *(written(row["differs"].get(name, ""))[:_VALUE_CHARS] for name in params),
                *(number(row["metrics"], name) for name in metrics),
            )
            for row in rows
        ),
    )


def _print_csv(rows: list[Row], by: str) -> None:
    def safe(value: object) -> object:
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        return value if is_number else cell(written(value))

    fixed = ("job_id", "name", "state", "step")
    params, metrics = _columns(rows, by)
    header = [*fixed, *(f"params.{n}" if n in (*fixed, *metrics) else n for n in params)]
    header += [f"metrics.{name}" if name in fixed else name for name in metrics]
    writer = csv_format.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(cell, header))
    for row in rows:
        values = [row[field] for field in fixed] + [row["differs"].get(n, "") for n in params]
        values += ["nan" if (v := row["metrics"].get(n, "")) is None else v for n in metrics]
        writer.writerow(map(safe, values))


def _draw(rows: list[Row], curves: list[Curve], metric: str, path: Path) -> None:
    from matplotlib.figure import Figure

    if not any(curve.steps for curve in curves):
        raise InvalidInput(f"there is nothing to plot: no job's history has {metric}")
    figure = Figure(figsize=(9, 5))
    axes = figure.subplots()
    figure.subplots_adjust(left=0.09, right=0.98, top=0.97)
    for at, (row, curve) in enumerate(zip(rows, curves, strict=False)):
        params = " ".join(f"{name}={written(value)}" for name, value in row["differs"].items())
        style: dict[str, Any] = {"color": "0.8", "zorder": 1}
        if at < _LABELLED:
            style = {"label": plotting.label(f"{row['job_id']} {params or row['name']}"[:70])}
        values = [float("nan") if value is None else value for value in curve.values]
        axes.plot(curve.steps, values, linewidth=1, marker="." if len(values) < 30 else "", **style)
    finite = [value for curve in curves for value in curve.values if value is not None]
    if finite and min(finite) > 0 and max(finite) > 100 * min(finite):
        axes.set_yscale("log")
    axes.set(xlabel="step", ylabel=plotting.label(metric))
    axes.legend(loc="upper right", fontsize="small")
    figure.savefig(path)
    left_out = f" It has the best {_CURVES} jobs." * (len(rows) > _CURVES)
    note(f"Wrote {path}.{left_out}")
