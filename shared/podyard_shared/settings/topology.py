"""The topology file: what an operator knows of the hosts, and their executors cannot find out."""

from collections.abc import Iterator
from math import prod
from typing import Annotated

from msgspec import Meta

from podyard_proto.base import Count, Name, Value
from podyard_proto.inventory import HostInfo
from podyard_proto.job import Amount, Shape
from podyard_proto.parsing import suggest
from podyard_shared.topology.accelerators import KINDS, TPUS, Sides, canonical_kind, parse_shape
from podyard_shared.topology.geometry import all_coordinates, host_grid


class HostEntry(Value, frozen=True, omit_defaults=True):
    """One host in the topology file. What is given here overrides what its executor reports."""

    name: Name
    #: The host's place in its pod's grid, counted in hosts and not in chips.
    coordinates: Annotated[tuple[Count, ...], Meta(min_length=2, max_length=3)] | None = None
    rack: Name | None = None
    zone: Name | None = None
    tflops: Amount | None = None
    link_gbps: Amount | None = None

    @property
    def place(self) -> Sides | None:
        if self.coordinates is None:
            return None
        x, y, z, *_ = *self.coordinates, 0
        return x, y, z


class PodEntry(Value, frozen=True, omit_defaults=True):
    """One pod in the topology file: its kind, its shape, its rules and its hosts."""

    name: Name
    #: A host of the pod that reports another kind takes no job.
    kind: str | None = None
    topology: Shape | None = None
    aligned: bool = True
    #: By default, as the file says for all pods.
    whole_pod_only: bool | None = None
    hosts: tuple[HostEntry, ...] = ()

    def mistakes(self) -> Iterator[str]:
        kind = canonical_kind(self.kind or "")
        placed = [host for host in self.hosts if host.coordinates]
        if self.kind is not None and kind not in KINDS:
            yield f"unknown kind {self.kind[:80]!r}; {suggest(kind, KINDS)}"
        elif self.kind and kind not in TPUS and (self.whole_pod_only or not self.aligned):
            yield f"whole_pod_only and aligned are for TPU pods, and {kind} is no TPU"
        elif self.topology is None:
            if placed:
                yield f"host {placed[0].name!r} has coordinates, so the pod needs a topology"
        elif (tpu := TPUS.get(kind)) is None:
            yield f"a topology needs a TPU's kind: one of {', '.join(TPUS)}"
        elif (shape := tpu.legal(self.topology)) is None:
            yield f"{kind} has no topology {self.topology}; it has {tpu.shapes_in_words()}"
        elif len(self.hosts) == 1 and prod(shape) in tpu.host_chips:
            yield from self._misplaced((1, 1, 1), placed)
        else:
            yield from self._misplaced(host_grid(shape), placed)

    def _misplaced(self, grid: Sides, placed: list[HostEntry]) -> Iterator[str]:
        size = "x".join(map(str, grid))
        seen: dict[Sides | None, str] = {}
        for host in placed:
            where = f"host {host.name!r} at {list(host.coordinates or ())}"
            if any(at >= side for at, side in zip(host.place or (), grid, strict=True)):
                yield f"{where} is outside the {size} grid (coordinates count hosts, from 0)"
            elif seen.setdefault(host.place, host.name) != host.name:
                yield f"{where} overlaps host {seen[host.place]!r}"
        for host in self.hosts if placed else ():
            if not host.coordinates:
                yield f"host {host.name!r} has no coordinates, though others have"
        if placed and (holes := [at for at in all_coordinates(grid) if at not in seen]):
            more = f" and {len(holes) - 1} more" if holes[1:] else ""
            yield f"the {size} grid has a hole: no host is at {list(holes[0])}{more}"
        if len(self.hosts) > prod(grid):
            yield f"it lists {len(self.hosts)} hosts, and {self.topology} has {prod(grid)}"


class Topology(Value, frozen=True):
    """The whole of a topology file."""

    pods: tuple[PodEntry, ...] = ()
    #: Named sets of hosts that jobs can ask for. A member is a host, a rack or a pod.
    groups: dict[Name, tuple[Name, ...]] = {}
    #: For each TPU pod that does not say. By default a real pod of several hosts is kept whole.
    whole_pod_only: bool | None = None

    def rule_for_parts(self, info: HostInfo, pod: PodEntry | None = None) -> tuple[bool, bool]:
        """Whether the host's pod is only used whole, and whether that is for want of a test."""
        if pod and pod.whole_pod_only is not None:
            return pod.whole_pod_only, False
        if self.whole_pod_only is not None:
            return self.whole_pod_only and info.kind in TPUS, False
        has_peers = bool(info.pod_topology and prod(parse_shape(info.pod_topology)) > info.chips)
        untested = info.platform == "tpu" and not info.emulated and has_peers
        return untested, untested

    def __post_init__(self) -> None:
        names: set[str] = set()
        homes: dict[str, str] = {}
        for pod in self.pods:
            if pod.name in names:
                raise ValueError(f"pod {pod.name!r} is listed twice")
            names.add(pod.name)
            for host in pod.hosts:
                if host.name in homes:
                    raise ValueError(
                        f"pod {pod.name!r}: host {host.name!r} is already in pod "
                        f"{homes[host.name]!r}"
                    )
                homes[host.name] = pod.name
            for mistake in pod.mistakes():
                raise ValueError(f"pod {pod.name!r}: {mistake}")
