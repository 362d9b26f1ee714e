"""What all hosts have in common. By itself, a host whose devices are its CPU."""

import asyncio
import logging
import os
from collections.abc import Callable, Iterator
from math import prod
from typing import Any

import psutil
from msgspec import structs
from nats.aio.client import Client
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from podyard_executor.hardware import sysfs
from podyard_executor.settings import ExecutorSettings
from podyard_proto import subjects
from podyard_proto.hosts import Exit, Generation
from podyard_proto.inventory import HostInfo, Share
from podyard_proto.job import JobSpec
from podyard_proto.parsing import InvalidInput, parse
from podyard_proto.telemetry import ChipReading, Telemetry
from podyard_shared import bus
from podyard_shared.topology.accelerators import TPUS
from podyard_shared.topology.geometry import host_grid

log = logging.getLogger(__name__)

#: Changes to a worker's environment. `None` removes a variable.
Variables = dict[str, str | None]

READING_INTERVAL_S = 5.0
GIB = 2**30

# fmt: off
#: A field of `ChipReading`, its metric, the factor to the metric's unit, and its help.
_CHIP_METRICS = (
    ("duty_cycle_percent", "duty_cycle_ratio", 0.01, "The share of the time that it computes."),
    ("memory_used_gb", "memory_used_bytes", GIB, "Its memory that is in use."),
    ("memory_total_gb", "memory_total_bytes", GIB, "All its memory."),
    ("celsius", "temperature_celsius", 1, "Its temperature."),
    ("throttle", "throttle_ratio", 1, "How far it has slowed itself, from 0 to 1."),
    ("power_watts", "power_watts", 1, "The power that it draws."),
    ("link_health", "link_health", 1, "Its worst link, from 0 (good) to 10 (dead)."),
    ("memory_errors", "memory_errors_total", 1, "Uncorrected errors since the driver loaded."),
)
# fmt: on


class Hardware:
    #: A job that fails with one of these in its last words was failed by the host.
    bad_host_signs: tuple[str, ...] = ()

    def __init__(self, info: HostInfo, settings: ExecutorSettings, warnings: list[str]) -> None:
        self.info = info
        #: What an operator should put right.
        self.warnings = warnings
        #: Processes that shared the devices before we came, such as a desktop's: no job's remains.
        self.residents: set[int] = set()
        self._settings = settings
        self._telemetry = Telemetry()

    async def prepare(self) -> None:
        """Finish `info`. Call it once, before the host takes work."""
        for warning in self.warnings:
            log.warning(warning)

    def environment(self, generation: Generation, rank: int, spec: JobSpec) -> Variables:
        """What a worker needs to see exactly its own devices."""
        devices = len(generation.members[rank].share.chips) * self.info.devices_per_chip
        return {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}

    def holders(self, share: Share) -> list[int]:
        """The processes that keep a share's chips from being used. May block."""
        return []

    def judge(self, exit: Exit) -> Exit:
        """A worker's exit, put down to the host where its words show that the devices failed."""
        is_ours = any(sign in exit.detail for sign in self.bad_host_signs)
        is_unexplained = exit.kind in ("error", "crashed")
        return structs.replace(exit, kind="device") if is_ours and is_unexplained else exit

    async def watch(self, client: Client, leave: Callable[[str], None]) -> None:
        """Runs as long as the executor. `leave` starts a drain, as SIGTERM does."""
        while True:
            celsius = await asyncio.to_thread(sysfs.hottest, self._settings.sysroot)
            chips = [chip for chip in await self._read_chips() if chip != ChipReading(chip.chip)]
            self._telemetry = Telemetry(tuple(chips), celsius)
            if self._telemetry != Telemetry():
                await bus.send(client, subjects.telemetry(self.info.name), self._telemetry)
            await asyncio.sleep(READING_INTERVAL_S)

    def metrics(self) -> Iterator[Metric]:
        """What a chip does not tell has no sample, rather than a zero."""
        for field, name, factor, description in _CHIP_METRICS:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"podyard_chip_{name}", description, labels=["host", "chip"])
            for reading in self._telemetry.chips:
                if (value := getattr(reading, field)) is not None:
                    family.add_metric([self.info.name, str(reading.chip)], value * factor)
            if family.samples:
                yield family
        if (celsius := self._telemetry.celsius) is not None:
            yield self._gauge("temperature_celsius", "The hottest of its own sensors.", celsius)

    async def _read_chips(self) -> list[ChipReading]:
        return []

    def _gauge(self, name: str, description: str, value: float) -> Metric:
        family = GaugeMetricFamily(f"podyard_host_{name}", description, labels=["host"])
        family.add_metric([self.info.name], value)
        return family


def host_memory_gb(settings: ExecutorSettings) -> float:
    return settings.memory_gb or round(psutil.virtual_memory().total / GIB, 1)


def describe(settings: ExecutorSettings, **found: Any) -> HostInfo:
    """What was found, under whatever the settings give."""
    names = "name address pod pod_topology coordinates rack zone price_per_hour cpu_cores"
    given = {name: getattr(settings, name) for name in names.split()}
    own = {"cpu_cores": os.cpu_count() or 1, "memory_gb": host_memory_gb(settings)}
    info = parse(HostInfo, own | found | {k: v for k, v in given.items() if v is not None})
    if info.pod_topology is None:
        return info
    if (tpu := TPUS.get(info.kind)) is None:
        raise InvalidInput(f"a pod topology is for TPU hosts, and this one is {info.kind}")
    if (shape := tpu.legal(info.pod_topology)) is None:
        raise InvalidInput(
            f"{tpu.kind} has no topology {info.pod_topology}; it has {tpu.shapes_in_words()}"
        )
    is_alone = prod(shape) <= info.chips
    grid = (1, 1, 1) if is_alone else host_grid(shape)
    place = info.coordinates or ((0, 0, 0) if is_alone else None)
    if place and any(at >= side for at, side in zip(place, grid, strict=True)):
        raise InvalidInput(
            f"the coordinates {list(place)} are outside the pod's {'x'.join(map(str, grid))} "
            "grid; they count hosts, from 0"
        )
    return structs.replace(info, pod_topology=tpu.format(shape), coordinates=place)
