"""What hosts have in common, whatever their devices."""

import asyncio
import logging
import os
from collections.abc import Callable, Iterator
from math import prod
from typing import Any, NamedTuple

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


class _ChipMetric(NamedTuple):
    """How one field of `ChipReading` is shown to Prometheus."""

    field: str
    name: str
    #: The field's value times this is in the metric's unit.
    factor: float
    description: str


_CHIP_METRICS = (
    _ChipMetric(
        "duty_cycle_percent", "duty_cycle_ratio", 0.01, "The share of the time that it computes."
    ),
    _ChipMetric("memory_used_gb", "memory_used_bytes", GIB, "Its memory that is in use."),
    _ChipMetric("memory_total_gb", "memory_total_bytes", GIB, "All its memory."),
    _ChipMetric("celsius", "temperature_celsius", 1, "Its temperature."),
    _ChipMetric("throttle", "throttle_ratio", 1, "How far it has slowed itself, from 0 to 1."),
    _ChipMetric("power_watts", "power_watts", 1, "The power that it draws."),
    _ChipMetric("link_health", "link_health", 1, "Its worst link, from 0 (good) to 10 (dead)."),
    _ChipMetric(
        "memory_errors", "memory_errors_total", 1, "Uncorrected errors since the driver loaded."
    ),
)


class Hardware:
    """A host's devices: what they are, how a worker is given some, and how they are doing.

    This class serves a host whose devices are its CPU. Each kind of accelerator has a subclass.
    """

    #: Error messages that mean a device has failed, and not the job that printed them.
    device_errors: tuple[str, ...] = ()

    def __init__(self, info: HostInfo, settings: ExecutorSettings, warnings: list[str]) -> None:
        self.info = info
        #: Problems with this host that an operator should put right.
        self.warnings = warnings
        #: Processes that were using the devices when the executor started, such as a desktop.
        #: They are no job's leftovers, so they do not count as holders.
        self.earlier_users: set[int] = set()
        #: The number of the last order to measure coordinates that was given, and of the last one
        #: that was carried out. The second is `None` on a host that measures none.
        self._ordered = 0
        self.measured: int | None = None
        self._settings = settings
        self._telemetry = Telemetry()

    async def prepare(self) -> None:
        """Logs what is wrong with the host. Call it once, before the host takes work."""
        for warning in self.warnings:
            log.warning(warning)

    def order_measurement(self, number: int) -> None:
        """Has `watch` measure the host's coordinates, once for each number."""
        self._ordered = number

    @property
    def is_measuring(self) -> bool:
        """Whether a measurement has the chips, or is about to take them."""
        return self.measured not in (None, self._ordered)

    def environment(self, generation: Generation, rank: int, spec: JobSpec) -> Variables:
        """The variables with which a worker sees its own devices and no others."""
        devices = len(generation.members[rank].share.chips) * self.info.devices_per_chip
        return {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}

    def made_exact(self, variables: Variables) -> Variables:
        """A program's `environment`, with what it takes to get the same bits in every run."""
        return variables

    def holders(self, share: Share) -> list[int]:
        """The processes that keep a share's chips from being used. May block."""
        return []

    def classify_exit(self, exit: Exit) -> Exit:
        """Returns a worker's exit, blamed on the devices if its message is one of their errors."""
        device_failed = any(error in exit.detail for error in self.device_errors)
        is_unexplained = exit.kind in ("error", "crashed", "collective")
        return structs.replace(exit, kind="device") if device_failed and is_unexplained else exit

    async def watch(self, client: Client, leave: Callable[[str], None]) -> None:
        """Publishes readings for as long as the executor runs.

        If the host is about to be taken away, calls `leave` with the reason, which starts a drain.
        """
        while True:
            celsius = await asyncio.to_thread(sysfs.hottest, self._settings.sysroot)
            chips = [chip for chip in await self._read_chips() if chip != ChipReading(chip.chip)]
            self._telemetry = Telemetry(tuple(chips), celsius)
            if self._telemetry != Telemetry():
                await bus.send(client, subjects.telemetry(self.info.name), self._telemetry)
            await asyncio.sleep(READING_INTERVAL_S)

    def metrics(self) -> Iterator[Metric]:
        """The latest readings, for Prometheus. An unknown value has no sample, and not a zero."""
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


def host_info(settings: ExecutorSettings, **found: Any) -> HostInfo:
    """The host's description from the fields that were `found`. The settings override them."""
    names = "name address pod pod_topology coordinates rack zone price_per_hour cpu_cores"
    given = {name: getattr(settings, name) for name in names.split()}
    own = {"cpu_cores": os.cpu_count() or 1, "memory_gb": host_memory_gb(settings)}
    info = parse(HostInfo, own | found | {k: v for k, v in given.items() if v is not None})
    return _with_checked_topology(info)


def _with_checked_topology(info: HostInfo) -> HostInfo:
    """Spells the pod's topology in the usual way, and checks the host's place in it."""
    if info.pod_topology is None:
        return info
    if (tpu := TPUS.get(info.kind)) is None:
        raise InvalidInput(f"a pod topology is for TPU hosts, and this one is {info.kind}")
    if (shape := tpu.legal(info.pod_topology)) is None:
        raise InvalidInput(
            f"{tpu.kind} has no topology {info.pod_topology}; it has {tpu.shapes_in_words()}"
        )
    is_whole_pod = prod(shape) <= info.chips
    grid = (1, 1, 1) if is_whole_pod else host_grid(shape)
    place = info.coordinates or ((0, 0, 0) if is_whole_pod else None)
    if place and any(at >= side for at, side in zip(place, grid, strict=True)):
        raise InvalidInput(
            f"the coordinates {list(place)} are outside the pod's {'x'.join(map(str, grid))} "
            "grid; they count hosts, from 0"
        )
    return structs.replace(info, pod_topology=tpu.format(shape), coordinates=place)
