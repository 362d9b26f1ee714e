"""What the map shows, whether it is drawn in a terminal or as SVG."""

import string
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Literal, NamedTuple

from podyard_proto.inventory import Geometry
from podyard_proto.layout_verbs import Holder, MappedHost, PodStatistics
from podyard_shared.topology.accelerators import parse_shape
from podyard_shared.topology.geometry import host_grid
from podyard_shared.wording import counted

By = Literal["job", "health", "temperature"]


class ChipStyle(NamedTuple):
    """How one chip is drawn. Each colour has a symbol, so the map reads the same without colour."""

    symbol: str
    colour: str
    meaning: str


FREE = ChipStyle(".", "#e3e7ec", "free")
ABSENT = ChipStyle(" ", "#ffffff", "no host has reported this place")
UNUSABLE = ChipStyle("#", "#7b8491", "not usable")
RELEASING = ChipStyle("~", "#bcc4cf", "being released")
SHARED = ChipStyle("+", "#d9c7a3", "shared by several jobs")
HEALTH = {
    "ready": ChipStyle(".", "#8fd3a8", "ready"),
    "draining": ChipStyle("d", "#f2cf6b", "draining"),
    "quarantined": ChipStyle("q", "#c9a0dc", "quarantined"),
    "lost": ChipStyle("x", "#ef7c72", "lost"),
}
HEAT = {
    "cool": ChipStyle(".", "#8ec5ee", "cool"),
    "warm": ChipStyle("w", "#f5b65a", "warm"),
    "critical": ChipStyle("!", "#ef6a5e", "critical"),
    "unknown": ChipStyle("?", "#e3e7ec", "no fresh reading"),
}
_JOB_COLOURS = (
    "#7db4e6", "#f5a962", "#7fcf9a", "#e98ca5", "#b9a0e8", "#e8d560",
    "#68cfd1", "#d39a7c", "#b0d069", "#e39ee0", "#93a4f0",
)  # fmt: skip
_JOB_SYMBOLS = string.ascii_uppercase + string.ascii_lowercase + string.digits


class Tile(NamedTuple):
    """How one host is drawn. Its chips are in index order, which on a TPU need not be physical."""

    chips: tuple[ChipStyle, ...]
    name: str = ""
    about: str = ""


class PodPicture(NamedTuple):
    """How one pod is drawn."""

    title: str
    summary: str
    #: Its grid's layers, by z, y and x; and its hosts that are on no grid.
    layers: list[list[list[Tile]]]
    loose: list[Tile]


class Picture(NamedTuple):
    """All that is drawn of the map: its pods, a legend and notes."""

    pods: list[PodPicture]
    legend: list[ChipStyle]
    #: What is the matter with hosts, a line for each cause.
    notes: list[str]


def compose(pods: Sequence[PodStatistics], hosts: Sequence[MappedHost], by: By) -> Picture:
    jobs = _job_marks(hosts)
    members: dict[tuple[str, str], list[MappedHost]] = {}
    for host in sorted(hosts, key=lambda host: _natural(host.info.name)):
        members.setdefault((host.info.pod, host.info.kind), []).append(host)
    drawn = [_pod(pod, members.get((pod.pod, pod.kind), []), by, jobs) for pod in pods]
    used = {mark for pod in drawn for tile in _tiles(pod) for mark in tile.chips}
    marks = {"job": (), "health": HEALTH.values(), "temperature": HEAT.values()}[by]
    legend = [mark for mark in (*marks, FREE, SHARED, RELEASING, UNUSABLE, ABSENT) if mark in used]
    return Picture(drawn, [*(jobs.values() if by == "job" else ()), *legend], _notes(hosts, by))


def _pod(
    pod: PodStatistics, hosts: list[MappedHost], by: By, jobs: dict[str, ChipStyle]
) -> PodPicture:
    grid = host_grid(parse_shape(pod.topology)) if pod.topology else (1, 1, 1)
    layers: list[list[list[Tile]]] = []
    loose = []
    for host in hosts:
        tile = Tile(_chips(host, by, jobs), host.info.name, _about(host))
        at = host.info.coordinates
        if at and host.info.chips == 4 and all(map(int.__lt__, at, grid)):
            layers = layers or [
                [[Tile((ABSENT,) * 4)] * grid[0] for _ in range(grid[1])] for _ in range(grid[2])
            ]
            if not layers[at[2]][at[1]][at[0]].name:
                layers[at[2]][at[1]][at[0]] = tile
                continue
        loose.append(tile)
    emulated = ", emulated" if any(host.info.emulated for host in hosts) else ""
    title = f"{pod.pod} ({' '.join(filter(None, (pod.kind, pod.topology)))}{emulated})"
    summary = f"{pod.total} devices: {pod.active} active, {pod.free} free"
    summary += f", {pod.unusable} not usable" if pod.unusable else ""
    if pod.largest_free_slice:
        summary += f"; largest free slice {pod.largest_free_slice}"
    summary += f"; fragmentation {pod.fragmentation:.0%}" if pod.free else ""
    return PodPicture(title, summary, layers, loose)


def _chips(host: MappedHost, by: By, jobs: dict[str, ChipStyle]) -> tuple[ChipStyle, ...]:
    if by == "temperature":
        return (HEAT[host.heat],) * host.info.chips
    if by == "health":
        barred = host.state == "ready" and not host.usable
        return (UNUSABLE if barred else HEALTH[host.state],) * host.info.chips

    def mark(holders: list[Holder]) -> ChipStyle:
        if active := [holder for holder in holders if not holder.releasing]:
            return SHARED if active[1:] else jobs[active[0].job_id]
        return RELEASING if holders else FREE if host.usable else UNUSABLE

    return tuple(mark([h for h in host.holders if n in h.chips]) for n in range(host.info.chips))


def _job_marks(hosts: Sequence[MappedHost]) -> dict[str, ChipStyle]:
    held: dict[str, list[tuple[MappedHost, Holder]]] = {}
    for host in hosts:
        for holder in host.holders:
            if not holder.releasing:
                held.setdefault(holder.job_id, []).append((host, holder))
    devices = {
        job_id: sum(len(h.chips) * host.info.devices_per_chip * h.percent for host, h in on) / 100
        for job_id, on in held.items()
    }
    marks = {}
    for number, job_id in enumerate(sorted(held, key=lambda job_id: (-devices[job_id], job_id))):
        holder, size = held[job_id][0][1], devices[job_id]
        joined = next((_mesh(h.geometry) for _, h in held[job_id] if h.geometry), "")
        marks[job_id] = ChipStyle(
            _JOB_SYMBOLS[number % len(_JOB_SYMBOLS)],
            _JOB_COLOURS[number % len(_JOB_COLOURS)],
            f"{job_id} {holder.name} ({holder.user}), {counted(size, 'device')}{joined}",
        )
    return marks


def _mesh(geometry: Geometry) -> str:
    if not geometry.hop_cost:
        return ""
    shape = "x".join(map(str, geometry.shape))
    name = f"{shape} {geometry.mesh}" if geometry.slices else f"ring of {shape}"
    slices = f"{geometry.slices} slices, each a " if geometry.slices > 1 else ""
    return f": {slices}{name}, {geometry.hop_cost:.1f} hops"


def _about(host: MappedHost) -> str:
    heat = host.heat if host.celsius is None else f"{host.heat}, {host.celsius:.0f} °C"
    jobs = " ".join(dict.fromkeys(holder.job_id for holder in host.holders))
    facts = host.info.rack, host.info.zone, host.state, f"heat {heat}", jobs, host.reason
    return "; ".join(filter(None, facts))


def _notes(hosts: Sequence[MappedHost], by: By) -> list[str]:
    def note(host: MappedHost) -> str:
        if host.state != "ready":
            return ", ".join(filter(None, (host.state, host.reason)))
        if host.reason or by != "temperature" or host.celsius is None:
            return host.reason
        return f"zone {host.info.zone or host.info.name} is {host.heat}: {host.celsius:.0f} °C"

    notes = []
    for text, group in groupby(sorted(filter(note, hosts), key=note), key=note):
        names = sorted((host.info.name for host in group), key=_natural)
        more = f" and {len(names) - 3} more" if names[3:] else ""
        notes.append(f"{', '.join(names[:3])}{more}: {text}")
    return notes


def _tiles(pod: PodPicture) -> Iterator[Tile]:
    yield from (tile for layer in pod.layers for row in layer for tile in row)
    yield from pod.loose


def _natural(name: str) -> tuple[str, int, str]:
    """A sort key by which host-10 follows host-9."""
    stem = name.rstrip(string.digits)
    return stem, len(name), name
