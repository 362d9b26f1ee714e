"""One frame of `podyard top`, as lines of text."""

import time
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise, zip_longest
from statistics import fmean
from typing import Any

from rich.text import Text

from podyard.cli import describe, event_summaries
from podyard.cli.drawing import terminal
from podyard.cli.drawing.picture import Picture, compose
from podyard.cli.output import printable
from podyard.cli.top_state import Overview
from podyard_proto.job_verbs import JobStatus
from podyard_proto.parsing import format_duration

_BARS = " ▁▂▃▄▅▆▇█"
_CURVE_ROWS = 3
_STATES = {"running": "green", "pending": "yellow", "paused": "blue"}
_HEADING = "bold reverse"


def frame(seen: Overview, width: int, height: int | None, plain: bool = False) -> list[Text]:
    """The lines of one frame. With `plain`, curves are told in words and no line is cut short."""
    picture = compose(seen.pods, seen.hosts, "job")
    sections = [
        _jobs(seen, width),
        _losses(seen) if plain else _curves(seen, picture, width),
        _queues(seen, width),
        _map(picture, width),
        _events(seen, width),
    ]
    room = [len(section) for section in sections]
    if height is not None:
        room = _divide(height - 1, room)
    lines = [_title(seen)]
    for section, count in zip(sections, room, strict=True):
        lines += _cut(section, count, newest_last=section is sections[-1])
    for line in () if plain else lines:
        line.truncate(width, overflow="ellipsis")
    return lines


def _divide(height: int, wanted: list[int]) -> list[int]:
    """Share out the lines. Every section gets a few, by importance, before any gets more."""
    jobs, curves, queues, pods, events = range(5)
    given = [0] * len(wanted)
    rounds = [(jobs, 5), (queues, 3), (pods, 6), (events, 3), (curves, 1 + _CURVE_ROWS)]
    rounds += [(jobs, 11), (queues, 6), (pods, 18), (events, 7), (jobs, height), (events, height)]
    for section, most in rounds:
        count = min(wanted[section], most, given[section] + height - sum(given))
        if count >= (wanted[section] if section == curves else min(2, wanted[section])):
            given[section] = max(given[section], count)
    return given


def _cut(section: list[Text], count: int, newest_last: bool) -> list[Text]:
    if count >= len(section) or not count:
        return section[:count]
    if newest_last:
        return [section[0], *section[1 - count :]]
    return [*section[: count - 1], Text(f"and {len(section) - count + 1} more lines", "dim")]


def _title(seen: Overview) -> Text:
    ready = sum(host.state == "ready" for host in seen.hosts)
    active, total = sum(pod.active for pod in seen.pods), sum(pod.total for pod in seen.pods)
    running, waiting = sum(q.running for q in seen.queues), sum(q.queue_depth for q in seen.queues)
    return Text.assemble(
        ("podyard", "bold"),
        f" {time.strftime('%H:%M:%S')}   hosts {ready}/{len(seen.hosts)}   "
        f"devices {active}/{total}   {running} running, {waiting} waiting",
    )


def _heading(text: str, width: int) -> Text:
    return Text(text.ljust(width), _HEADING)


def _jobs(seen: Overview, width: int) -> list[Text]:
    each = max(14, min(30, width - 66))
    heading = f"{'JOB':<13}{'NAME':<{each}} STATE   WORKERS {'STEP':>13} {'LOSS':>7} GOODPUT   LEFT"
    lines = [_heading(heading, width)]
    for job in seen.jobs:
        name = Text(_one_line(job.name))
        name.truncate(each, overflow="ellipsis", pad=True)
        state = f"{job.state:<8}", _STATES.get(job.state, "")
        lines.append(Text.assemble(f"{job.job_id:<13}", name, " ", state, _standing(job)))
    return lines if seen.jobs else [*lines, Text("No job runs or waits.", "dim")]


def _standing(job: JobStatus) -> str:
    if job.state != "running":
        start = describe.start_time(job)
        return "; ".join(filter(None, (start and f"in {start}", _one_line(job.reason))))
    loss = f"{value:.4g}" if (value := job.metrics.get("loss")) is not None else ""
    share = describe.productive_share(job.goodput)
    goodput = "" if share is None else f"{share:.0%}"
    left = "" if job.finish_eta_s is None else format_duration(job.finish_eta_s)
    workers = sum(worker.state not in ("failed", "removing") for worker in job.workers)
    return f"{workers:>7} {describe.steps_done(job):>13} {loss:>7} {goodput:>7} {left:>6}"


def _losses(seen: Overview) -> list[Text]:
    return [
        Text(f"{job_id} loss {points[0][1]:.4g} at first, {points[-1][1]:.4g} now")
        for job_id, curve in seen.curves.items()
        if (points := curve.points())
    ]


def _curves(seen: Overview, picture: Picture, width: int) -> list[Text]:
    drawn = {job_id: points for job_id, curve in seen.curves.items() if (points := curve.points())}
    names = {job.job_id: job.name for job in seen.jobs}
    each, charts = width // max(len(drawn), 1), []
    for job_id, points in drawn.items():
        values = resample(points, max(1, each - 10))
        low, high = min(values), max(values)
        colour = next((m.colour for m in picture.legend if m.meaning.startswith(job_id)), "cyan")
        title = Text(f"LOSS {job_id} {names[job_id]}".ljust(each)[:each], _HEADING)
        labels = [f"{high:.3g}", *[""] * (_CURVE_ROWS - 2), f"{low:.3g}"]
        rows = [
            Text.assemble((f"{label:>8} "[-9:], "dim"), (row, colour), " ")
            for label, row in zip(labels, bars(values, _CURVE_ROWS), strict=True)
        ]
        charts.append([title, *rows])
    return [Text().join(row) for row in zip(*charts, strict=True)]


def resample(points: Sequence[tuple[int, float]], columns: int) -> list[float]:
    """The mean loss in each column of a chart. A column with no point shows the next one."""
    steps = [step for step, _ in points]
    span = (steps[-1] - steps[0] + 1) / columns
    edges = [bisect_left(steps, steps[0] + span * column) for column in range(columns + 1)]
    return [
        fmean(loss for _, loss in points[min(a, len(points) - 1) : max(b, a + 1)])
        for a, b in pairwise(edges)
    ]


def bars(values: Sequence[float], rows: int) -> list[str]:
    low, high = min(values), max(values)
    eighths = [1 + round((v - low) / (high - low or 1) * (8 * rows - 1)) for v in values]
    return [
        "".join(_BARS[max(0, min(8, height - 8 * row))] for height in eighths)
        for row in reversed(range(rows))
    ]


def _queues(seen: Overview, width: int) -> list[Text]:
    heading = f"{'QUEUE':<20} {'STRATEGY':<12} WAITING RUNNING {'DEVICES':>12}  MEAN WAIT"
    lines = [_heading(heading, width)]
    for queue in sorted(seen.queues, key=lambda queue: (-queue.queue_depth, -queue.running)):
        held = f"{queue.used_devices:g}" + ("" if queue.quota is None else f" of {queue.quota}")
        lines.append(
            Text(
                f"{queue.name[:20]:<20} {queue.strategy:<12} {queue.queue_depth:>7} "
                f"{queue.running:>7} {held:>12} {format_duration(queue.avg_wait_s):>10}"
            )
        )
    return lines


def _map(picture: Picture, width: int) -> list[Text]:
    """The lines of the pods. The legend stands beside the first pod that leaves room for it."""
    key = list(terminal.lines(picture._replace(pods=[], notes=[]), width))
    key += [Text(_one_line(note), "red") for note in picture.notes]
    lines: list[Text] = []
    for pod in picture.pods:
        grid = [line for line in terminal.lines(Picture([pod], [], []), width) if line][2:]
        wide = max(map(len, grid), default=0)
        if key and wide <= width // 3:
            pairs = zip_longest(grid, key, fillvalue=Text())
            grid, key = [left + " " * (wide + 3 - len(left)) + right for left, right in pairs], []
        summary = pod.summary.partition(";")[0].partition(": ")[2]
        lines += [_heading(f"POD {_one_line(pod.title)}: {summary}", width), *grid]
    return lines + key


def _events(seen: Overview, width: int) -> list[Text]:
    return [_heading("EVENTS", width), *map(_event, seen.events)]


def _event(event: dict[str, Any]) -> Text:
    clock = time.strftime("%H:%M:%S ", time.localtime(event["time"]))
    style = "red" if event_summaries.is_trouble(event) else ""
    return Text.assemble((clock, "dim"), (_one_line(event_summaries.headline(event)), style))


def _one_line(text: str) -> str:
    return printable(text.partition("\n")[0].replace("\t", " "))
