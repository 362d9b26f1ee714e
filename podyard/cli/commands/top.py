import asyncio
import io
import re
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from podyard.cli.drawing.top_frame import frame
from podyard.cli.options import Json, Url
from podyard.cli.output import console, note, print_json, printable, say
from podyard.cli.top_state import Overview
from podyard.client import AsyncClient
from podyard.errors import PodyardError
from podyard_proto.parsing import InvalidInput, parse_duration

_WIDTH, _SVG_HEIGHT = 80, 28
#: Rich's own frame would fetch a font.
_SVG = """<svg viewBox="0 0 {width} {height}" xmlns="http://www.w3.org/2000/svg">
<style>
.{unique_id}-matrix {{ font: {char_height}px "DejaVu Sans Mono", Menlo, Consolas, monospace }}
.{unique_id}-title {{ font: 18px sans-serif }}
{styles}
</style>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})">
{backgrounds}
<g class="{unique_id}-matrix">{matrix}</g>
</g>
</svg>
"""


async def command(
    *,
    interval: Annotated[str, Parameter(help="The time between two looks.")] = "2s",
    svg: Annotated[Path | None, Parameter(help="Write one frame to this file, as SVG.")] = None,
    url: Url = None,
    json: Json = False,
) -> None:
    """Watch jobs, losses, queues, pods and events until Ctrl-C. In a pipe, print them once."""
    if (pause := parse_duration(interval)) < 0.1:
        raise InvalidInput("--interval must be at least 0.1s")
    seen, screen = Overview(), console()
    async with AsyncClient(url) as client:
        await seen.refresh(client)
        if svg:
            svg.write_text(_as_svg(seen), encoding="utf-8")
            note(f"Wrote {svg}.")
        if json:
            losses = {job_id: curve.points() for job_id, curve in seen.curves.items()}
            lists = {"jobs": seen.jobs, "queues": seen.queues, "pods": seen.pods}
            print_json(lists | {"losses": losses, "events": list(seen.events)})
        elif svg:
            return
        elif screen.is_terminal and not screen.is_dumb_terminal and screen.encoding[:3] == "utf":
            await _watch(client, seen, screen, pause)
        else:
            for line in frame(seen, _WIDTH, None, plain=True):
                say(line.plain.rstrip())


async def _watch(client: AsyncClient, seen: Overview, screen: Console, pause: float) -> None:
    trouble = ""

    def draw() -> Group:
        lines = frame(seen, screen.width, screen.height)
        if trouble:
            lines[0] = Text(f"out of date: {trouble}"[: screen.width], "bold red")
        return Group(*lines)

    with Live(draw(), console=screen, screen=True, auto_refresh=False) as live:
        while True:
            live.update(draw(), refresh=True)
            await asyncio.sleep(pause)
            try:
                await seen.refresh(client)
                trouble = ""
            except (PodyardError, TimeoutError) as error:  # An outage is when people look.
                trouble = printable(str(error)).partition("\n")[0]


def _as_svg(seen: Overview) -> str:
    screen = Console(record=True, width=_WIDTH, file=io.StringIO(), color_system="truecolor")
    screen.print(Group(*frame(seen, _WIDTH, _SVG_HEIGHT)))
    drawn = screen.export_svg(title="podyard top", code_format=_SVG, unique_id="top")
    # Rich defines no clip path for the last line, and lines that fit need none.
    return re.sub(r' clip-path="[^"]*"', "", drawn)
