from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from podyard.cli.drawing.picture import By, compose
from podyard.cli.options import Json, Url
from podyard.cli.output import console, note, print_json, say
from podyard.cli.top_state import read_map
from podyard.client import AsyncClient
from podyard_proto.parsing import InvalidInput, suggest

#: Where the output is not a terminal.
_WIDTH = 100


async def command(
    *,
    by: Annotated[By, Parameter(help="What the colours show.")] = "job",
    pod: Annotated[str | None, Parameter(help="Show only this pod.")] = None,
    svg: Annotated[Path | None, Parameter(help="Write the map to this file, as SVG.")] = None,
    url: Url = None,
    json: Json = False,
) -> None:
    """Draw the pods: who holds each chip, which hosts are healthy, or how warm they are."""
    async with AsyncClient(url) as client:
        pods, hosts = await read_map(client)
    if pod is not None:
        if pod not in (names := {entry.pod for entry in pods}):
            raise InvalidInput(f"there is no pod {pod!r}; {suggest(pod, names)}")
        pods = [entry for entry in pods if entry.pod == pod]
        hosts = [host for host in hosts if host.info.pod == pod]
    if svg:
        from podyard.cli.drawing.svg import svg as draw

        svg.write_text(draw(compose(pods, hosts, by)), encoding="utf-8")
        note(f"Wrote {svg}.")
    if json:
        counts = ("total", "active", "free", "unusable")
        devices = {name: sum(getattr(entry, name) for entry in pods) for name in counts}
        print_json({"devices": devices, "pods": pods, "hosts": hosts})
    elif not hosts:
        say("No host has joined the cluster.")
    elif not svg:
        from podyard.cli.drawing.terminal import lines

        screen = console()
        for line in lines(compose(pods, hosts, by), screen.width if screen.is_terminal else _WIDTH):
            if screen.is_terminal and screen.encoding.startswith("utf"):
                screen.print(line)
            else:
                say(line.plain.rstrip())
