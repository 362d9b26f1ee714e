"""Curves: reading them, the controls that pick them, and ECharts' options for drawing them."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from podyard.cli.web.nodes import Child, Node, On, h
from podyard.cli.web.parts import select
from podyard.cli.web.screen import Screen
from podyard_proto.search_verbs import Curve, GetCurve
from podyard_shared.printable import printable

#: These, and the greys below, can be read on both themes.
COLOURS = (
    "#4c7df0", "#ef8a2b", "#22a875", "#e0527a", "#9468e6", "#1fadc4",
    "#c2a014", "#b0714e", "#7fae2e", "#d660cf", "#6b7a99", "#e5533d",
)  # fmt: skip
MARKS = {"restart": "#e5533d", "resize": "#9468e6", "checkpoint": "#22a875"}
_INK, _RULE = "#808a9b", "rgba(128, 138, 155, 0.18)"
#: The share of a narrow chart's width that a mark's name takes.
_NAME_WIDTH = 0.12
_NUMBER = "v => v == null ? 'not finite' : String(+(+v).toPrecision(4))"
_START_BRUSH = """e => getElement(e.currentTarget).chart?.dispatchAction(
    {type: 'takeGlobalCursor', key: 'brush', brushOption: {brushType: 'lineX'}})"""
_END_BRUSH = """e => { if (e.areas[0]) emit({steps: e.areas[0].coordRange});
    for (const chart of document.querySelectorAll('.chart'))
        getElement(chart).chart?.dispatchAction({type: 'brush', areas: []}) }"""


class Trace(NamedTuple):
    name: str
    colour: str
    curve: Curve


class StepMark(NamedTuple):
    """Something that happened at a step. Its kind is one of `MARKS`."""

    kind: str
    step: int
    text: str


async def read_curve(screen: Screen, job_id: str, metric: str, points: int) -> Curve:
    """As much of a curve as the scheduler has read so far, within the steps that the URL names."""
    first, last = screen.number("from") or 0, screen.number("to")
    request = GetCurve(job_id, metric, points, first, last)
    return await screen.client.request("curve", request, Curve)


def controls(screen: Screen, metrics: Iterable[str], default: str) -> Child:
    """The choice of metric, scale and steps. `default` says what is shown with no metric chosen."""
    chosen = screen.query.get("metric", "")
    options = {"": default} | {name: name for name in (*metrics, chosen) if name}
    is_zoomed = "from" in screen.query or "to" in screen.query
    return (
        screen.link(".button", "Show all steps", {"from": None, "to": None})
        if is_zoomed
        else h("small.quiet", "Drag to zoom"),
        select("Metric", options, chosen, lambda name: screen.go(metric=name)),
        screen.choices("scale", {"": "Linear", "log": "Log"}),
    )


def chart(
    screen: Screen, metric: str, traces: Sequence[Trace], marks: Sequence[StepMark] = ()
) -> Node:
    def zoom(brushed: dict[str, Any]) -> None:
        first, last = (max(0, round(step)) for step in brushed["steps"])
        if last > first:
            screen.go(**{"from": first, "to": last})  # type: ignore[arg-type]

    is_log = screen.query.get("scale") == "log"
    return h(
        "chart.chart",
        options=_options(traces, marks, is_log),
        key=(metric, is_log),
        role="img",
        aria_label=f"{metric} by step",
        data_points=sum(len(trace.curve.steps) for trace in traces),
        on={"mouseenter": On(None, _START_BRUSH), "chart:brushEnd": On(zoom, _END_BRUSH)},
    )


def _options(traces: Sequence[Trace], marks: Sequence[StepMark], is_log: bool) -> dict[str, Any]:
    axis = {"axisLine": {"show": False}, "axisTick": {"show": False}}
    series = [_series(trace, is_log) for trace in traces]
    if series:
        named = named_marks(marks, traces[0].curve.steps)
        lines = tuple(_mark_line(mark, is_named=mark in named) for mark in marks)
        series[0]["markLine"] = {"symbol": "none", "data": lines}
    return {
        "animation": False,
        "textStyle": {"fontFamily": "Roboto, sans-serif"},
        "grid": {"left": 56, "right": 24, "top": 22, "bottom": 26},
        "toolbox": {"show": False},
        "brush": {"xAxisIndex": 0, "brushStyle": {"color": _RULE, "borderColor": _INK}},
        "tooltip": {
            "trigger": "axis",
            "order": "valueDesc",
            "confine": True,
            "backgroundColor": "var(--raised)",
            "borderColor": "var(--line)",
            "textStyle": {"color": "var(--ink)", "fontSize": 12},
            "axisPointer": {"label": {":formatter": "at => 'step ' + at.value.toLocaleString()"}},
            ":valueFormatter": _NUMBER,
        },
        "xAxis": axis
        | {
            "type": "value",
            "min": "dataMin",
            "max": "dataMax",
            "minInterval": 1,
            "splitLine": {"show": False},
            "axisLabel": {"color": _INK, "hideOverlap": True},
        },
        "yAxis": axis
        | {
            "type": "log" if is_log else "value",
            "scale": True,
            "splitLine": {"lineStyle": {"color": _RULE}},
            "axisLabel": {"color": _INK, ":formatter": _NUMBER},
        },
        "series": series,
    }


def _series(trace: Trace, is_log: bool) -> dict[str, Any]:
    values = (None if is_log and v is not None and v <= 0 else v for v in trace.curve.values)
    return {
        "type": "line",
        "name": printable(trace.name),
        "color": trace.colour,
        "showSymbol": len(trace.curve.steps) < 30,
        "symbol": "circle",
        "lineStyle": {"width": 1.5},
        # NiceGUI would wrap each list to watch it for changes, and leaves tuples alone.
        "data": tuple(zip(trace.curve.steps, values, strict=True)),
    }


def named_marks(marks: Iterable[StepMark], steps: Sequence[int]) -> list[StepMark]:
    """The marks whose names fit above a curve of these steps. The rest show theirs on hover."""
    if not steps:
        return []
    named: list[StepMark] = []
    gap = (steps[-1] - steps[0]) * _NAME_WIDTH
    for mark in sorted(marks, key=lambda mark: mark.step):
        is_shown = mark.kind != "checkpoint" and steps[0] <= mark.step <= steps[-1]
        if is_shown and (not named or mark.step - named[-1].step > gap):
            named.append(mark)
    return named


def _mark_line(mark: StepMark, *, is_named: bool) -> dict[str, Any]:
    colour, is_minor = MARKS[mark.kind], mark.kind == "checkpoint"
    label = {"formatter": "{b}", "color": colour, "fontSize": 11}
    return {
        "xAxis": mark.step,
        "name": mark.text,
        "label": label | {"show": is_named},
        "emphasis": {"label": label | {"show": True}},
        "lineStyle": {"color": colour, "type": "dotted" if is_minor else "dashed"},
    }
