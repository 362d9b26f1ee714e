"""The small nodes that screens share, and numbers in words."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from podyard.cli.web.nodes import Child, Node, On, h
from podyard.comparing import written
from podyard_proto.parsing import format_duration


def button(label: str, call: Callable[[], Any], kind: str = "") -> Node:
    return h(f"button.{kind}", label, type="button", key=label, on={"click": On(call)})


def checkbox(label: str, is_checked: bool, call: Callable[[bool], Any]) -> Node:
    on = {"change": On(call, "e => emit(e.target.checked)")}
    return h("input", type="checkbox", checked=is_checked, aria_label=label, on=on)


def search_box(label: str, text: str, call: Callable[[str], Any]) -> Node:
    """It tells its text once the typing pauses. The browser alone changes what it holds."""
    script = """e => { clearTimeout(e.target.wait);
        e.target.wait = setTimeout(emit, 200, e.target.value) }"""
    return h(
        "input.search",
        type="search",
        placeholder=label,
        aria_label=label,
        maxlength=1000,
        defaultValue=text,
        on={"input": On(call, script)},
    )


def select(label: str, options: Mapping[str, str], chosen: str, call: Callable[[str], Any]) -> Node:
    return h(
        "select",
        (h("option", text, value=v, selected=v == chosen, key=v) for v, text in options.items()),
        aria_label=label,
        on={"change": On(call, "e => emit(e.target.value)")},
    )


def card(title: str, *content: Child, tools: Child = None) -> Node:
    return h("section.card", h("header", h("h2", title), h(".tools", tools)), content, key=title)


def empty(title: str, *advice: Child) -> Node:
    """What stands in for a list with nothing in it: why, and what to do."""
    return h(".empty", h("h3", title), (h("p", line) for line in advice if line))


def table(headers: Iterable[Node | str], rows: Iterable[Node], selector: str = "") -> Node:
    """A header that starts with `>` is that of a column of numbers."""
    cells = (
        h("th" + ".number" * one.startswith(">"), one.lstrip(">")) if isinstance(one, str) else one
        for one in headers
    )
    return h(".scrolls", h(f"table{selector}", h("thead", h("tr", cells)), h("tbody", rows)))


def facts(pairs: Mapping[str, Child]) -> Node:
    return h("dl.facts", ((h("dt", k), h("dd", v)) for k, v in pairs.items() if v))


def figures(pairs: Mapping[str, str]) -> Node:
    """A row of large numbers, each under its name."""
    return h(".figures", (h("", h("small", k), h("b", v), key=k) for k, v in pairs.items() if v))


def pill(state: str, text: str = "") -> Node:
    return h(f"span.pill.{state}", text or state)


def bar(share: float, kind: str = "") -> Node:
    return h(f".bar.{kind}", h("i", style=f"width: {min(share, 1):.1%}"))


def swatch(colour: str) -> Node:
    return h("i.swatch", style=f"background: {colour}")


def pairs(values: Mapping[str, Any]) -> str:
    return "  ".join(f"{name}={written(value)}" for name, value in values.items())[:300]


def metric(values: Mapping[str, float | None], name: str) -> str:
    if name not in values:
        return ""
    return "not finite" if (value := values[name]) is None else f"{value:.4g}"


def duration(seconds: float | None) -> str:
    return "" if seconds is None else format_duration(seconds)


def ago(moment: float) -> str:
    seconds = time.time() - moment
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f}{unit} ago"
    return "just now"


def clock(moment: float | None, pattern: str = "%b %d %H:%M:%S") -> str:
    try:
        return "" if moment is None else time.strftime(pattern, time.localtime(moment))
    except (OverflowError, OSError, ValueError):  # A log's times come from the job's hosts.
        return ""


def file_size(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
