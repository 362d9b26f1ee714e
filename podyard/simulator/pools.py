"""The hosts of a simulated cluster, what a trace's jobs ask of them, and when they are down."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from podyard.simulator.traces import Fault, TraceJob
from podyard_layout import emulation
from podyard_proto.inventory import HostInfo
from podyard_proto.job import Resources
from podyard_proto.parsing import InvalidInput
from podyard_shared.topology.accelerators import parse_shape

#: In a flat pool, a fault takes this many devices: one server's worth.
NODE_DEVICES = 8
_MOST_DEVICES = 1_000_000
_MOST_HOSTS = 50_000


@dataclass(frozen=True, slots=True)
class Pool:
    """The simulated cluster: `devices` with no topology, or `pods` pods such as "v5e-256"."""

    devices: int | None = None
    pod: str | None = None
    pods: int = 1

    def __post_init__(self) -> None:
        if (self.devices is None) == (self.pod is None):
            raise InvalidInput("give either --devices N, for a flat pool, or --pod NAME")
        if self.devices is not None and not 1 <= self.devices <= _MOST_DEVICES:
            raise InvalidInput(f"--devices must be from 1 to {_MOST_DEVICES}")
        if not 1 <= self.pods <= 1000 or (self.pods > 1 and not self.pod):
            raise InvalidInput("--pods must be from 1 to 1000, and goes with --pod")

    def nodes(self, divided: bool) -> list[list[HostInfo]]:
        """The hosts, in the groups that fail together.

        A flat pool is one host, unless parts of it are to fail: then each device is a host.
        """
        if self.pod:
            _require_few_hosts(len(emulation.emulate(self.pod, 1)) * self.pods)
            return [[host] for host in emulation.emulate(self.pod, self.pods)]
        assert self.devices
        if not divided:
            return [[HostInfo("pool", self.devices)]]
        _require_few_hosts(self.devices)
        hosts = [HostInfo(f"device-{number}", 1) for number in range(self.devices)]
        return [hosts[at : at + NODE_DEVICES] for at in range(0, len(hosts), NODE_DEVICES)]

    def request(self, job: TraceJob, divided: bool) -> tuple[Resources, int]:
        """What the job asks for, and the devices that it then holds."""
        if self.pod and job.topology:
            resources, devices = emulation.round_up(self.pod, job.devices)
            if (resources.workers or 1) == 1:
                return resources, devices
            shaped = Resources(accelerator=resources.accelerator, topology=job.topology)
            return shaped, prod(parse_shape(job.topology))
        if self.pod:
            return emulation.round_up(self.pod, job.devices)
        return Resources(job.devices) if divided else Resources(1, job.devices), job.devices


def _require_few_hosts(count: int) -> None:
    if count > _MOST_HOSTS:
        raise InvalidInput(f"that pool takes {count:,} simulated hosts, of at most {_MOST_HOSTS:,}")


class HostChange(NamedTuple):
    """A host goes down, or comes back up."""

    time: float
    up: bool
    host: HostInfo


def outages(faults: Sequence[Fault], nodes: list[list[HostInfo]]) -> list[HostChange]:
    """When hosts go down and come back, in order of time.

    The trace's nodes are dealt out to the pool's at random, the same way every time. A smaller
    pool gets only some of them; in a larger one, the rest never fail.
    """
    spans: dict[str, list[list[float]]] = defaultdict(list)
    for fault in sorted(faults, key=lambda fault: fault.start_s):
        own = spans[fault.node]
        if own and fault.start_s <= own[-1][1]:
            own[-1][1] = max(own[-1][1], fault.end_s)
        else:
            own.append([fault.start_s, fault.end_s])
    dealer = random.Random(0)
    count = min(len(spans), len(nodes))
    changes = [
        HostChange(time, up, host)
        for name, node in zip(
            dealer.sample(sorted(spans), count), dealer.sample(nodes, count), strict=True
        )
        for start, end in spans[name]
        for time, up in ((start, False), (end, True))
        for host in node
    ]
    return sorted(changes, key=lambda change: (change.time, change.up))
