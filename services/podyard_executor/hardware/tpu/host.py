"""Finding a host's TPU chips, and looking after them while the executor runs."""

import asyncio
import ipaddress
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from math import prod
from pathlib import Path

import psutil
import xxhash
from msgspec import structs
from nats.aio.client import Client
from prometheus_client import Metric

from podyard_executor.common import tpu_wiring
from podyard_executor.common.tool_messages import ChipCoordinates
from podyard_executor.hardware import sysfs
from podyard_executor.hardware.base import Hardware, Variables, host_info
from podyard_executor.hardware.sysfs import PciDevice
from podyard_executor.hardware.tpu import cloud, coordinates
from podyard_executor.hardware.tpu.cloud import MetadataClient, PodFacts
from podyard_executor.hardware.tpu.environment import for_probe, for_worker, for_worker_on_whole_pod
from podyard_executor.hardware.tpu.readings import Readings, is_installed
from podyard_executor.processes.tool_process import NoAnswer, ToolProcess
from podyard_executor.settings import ExecutorSettings
from podyard_proto.hosts import Generation
from podyard_proto.inventory import Geometry, HostInfo, Share
from podyard_proto.job import JobSpec
from podyard_proto.parsing import InvalidInput
from podyard_proto.telemetry import ChipReading
from podyard_shared.daemon import process
from podyard_shared.topology.accelerators import (
    HOST_BLOCK,
    TPUS,
    Sides,
    Tpu,
    canonical_kind,
    parse_shape,
)
from podyard_shared.topology.geometry import host_grid

log = logging.getLogger(__name__)

_GOOGLE = "0x1ae0"
#: The kind of TPU for each PCI device id. v2 and v3 share an id, and differ in the subsystem.
_KINDS = {
    "0x0027/0x004e": "v2", "0x0027/0x004f": "v3", "0x005e": "v4", "0x0062": "v5p",
    "0x0063": "v5e", "0x006f": "v6e", "0x0076": "v7x",
}  # fmt: skip
#: These kinds appear as /dev/accelN. Later kinds are reached through VFIO.
_WITH_OWN_DRIVER = ("v2", "v3", "v4")

NOTICE_INTERVAL_S = 1.0
_MAINTENANCE_INTERVAL_S = 300.0
_ORDER_INTERVAL_S = 0.2

_HUGE_PAGES = "sys/kernel/mm/transparent_hugepage/enabled"
#: JAX asks for transparent huge pages on all kinds but these.
_WITHOUT_HUGE_PAGES = ("v2", "v3", "v4")


class TpuHardware(Hardware):
    """A host's TPU chips, with the host's place in its pod and the cloud's notices about it."""

    device_errors = (
        "Couldn't open iommu group",
        "TPU initialization failed",
        "Failed to initialize TPU system",
        "No accelerator found",
    )

    def __init__(
        self,
        info: HostInfo,
        settings: ExecutorSettings,
        warnings: list[str],
        facts: PodFacts,
        metadata: MetadataClient | None,
        device_files: Sequence[Path],
    ) -> None:
        super().__init__(info, settings, warnings)
        self._facts, self._metadata, self._device_files = facts, metadata, device_files
        self._shape = parse_shape(info.pod_topology) if info.pod_topology else None
        self._readings = Readings(info, settings.tpu_metrics_port)
        self._maintenance_at: float | None = None
        if self._shape and prod(self._shape) > info.chips and settings.probe_timeout > 0:
            self.measured = 0

    async def _measure_when_ordered(self) -> None:
        while True:
            if self.is_measuring:
                number = self._ordered
                await self.measure()
                self.measured = number
            await asyncio.sleep(_ORDER_INTERVAL_S)

    async def measure(self) -> None:
        """Adds the coordinates to `info`. A host that knows its own takes part for the others."""
        assert self._shape
        try:
            place = await self._measure_coordinates(self._shape)
        except (NoAnswer, ValueError) as error:
            log.warning(
                "cannot measure this host's coordinates, without which it joins no box of several "
                "hosts but its whole pod; this is tried again, or the topology file can give them",
                extra={"error": str(error)},
            )
            return
        if self._settings.coordinates:
            return
        self.info = structs.replace(self.info, coordinates=place)
        log.info("measured the coordinates", extra={"coordinates": place})
        try:
            coordinates.store(self._settings.dir, self.info, place)
        except OSError as error:
            log.warning("cannot store the coordinates", extra={"error": str(error)})

    def environment(self, generation: Generation, rank: int, spec: JobSpec) -> Variables:
        port, geometry, facts = self._settings.tpu_metrics_port, generation.geometry, self._facts
        is_whole = self._shape and prod(geometry.shape) == prod(self._shape)
        # A job's other slices may be on pods with other wiring, and all must be told the same.
        if is_whole and geometry.slices == 1 and self._is_described_by_the_cloud:
            told = [word == "true" for word in facts.wrap.lower().split(",")]
            wrap, twisted = told if facts.wrap else geometry.wrap, facts.twisted.lower() == "true"
            return for_worker_on_whole_pod(port, tpu_wiring.describe(wrap, twisted=twisted))
        variables = for_worker(generation, rank, self.info.chips, port)
        if facts.resilient and all(geometry.wrap):
            # Only whole cubes have optical links, and libtpu no longer asks the cloud about them.
            variables["ENABLE_ICI_RESILIENCY"] = facts.resilient
        return variables

    @property
    def _is_described_by_the_cloud(self) -> bool:
        """Whether libtpu would find the same pod by itself, which a topology file may overrule."""
        told = _shape(TPUS[self.info.kind], self._facts.topology)
        return bool(told and self._shape and prod(told) == prod(self._shape))

    def holders(self, share: Share) -> list[int]:
        found = sysfs.holders(self._device_files)
        if found and len(share.chips) < self.info.chips:
            # Which file is which chip is not known until libtpu starts. Our own descendants are
            # the other chips' workers, since a worker counts as ended only once its processes are.
            ours = {child.pid for child in psutil.Process().children(recursive=True)}
            return [pid for pid in found if pid not in ours]
        return found

    async def watch(self, client: Client, leave: Callable[[str], None]) -> None:
        work = [super().watch(client, leave)]
        if self.measured is not None:
            work.append(self._measure_when_ordered())
        if self._metadata:
            work += [_watch_notices(self._metadata, leave), self._watch_maintenance(self._metadata)]
        try:
            await process.race(*work)
        finally:
            await self._readings.close()

    def metrics(self) -> Iterator[Metric]:
        yield from super().metrics()
        if self._maintenance_at is not None:
            description = "When the cloud's next maintenance window opens."
            yield self._gauge("maintenance_timestamp_seconds", description, self._maintenance_at)

    async def _read_chips(self) -> list[ChipReading]:
        return await self._readings.read()

    async def _watch_maintenance(self, metadata: MetadataClient) -> None:
        """Only reports planned maintenance. Its window is hours long, so a drain awaits notice."""
        while True:
            planned = await asyncio.to_thread(cloud.planned_maintenance, metadata)
            if planned not in (None, self._maintenance_at):
                log.warning("the cloud plans maintenance", extra={"window_opens": planned})
            self._maintenance_at = planned
            await asyncio.sleep(_MAINTENANCE_INTERVAL_S)

    async def _measure_coordinates(self, shape: Sides) -> Sides:
        """Runs the `tpu_probe` tool, which answers only if all the pod's hosts run it too."""
        tpu, facts, grid = TPUS[self.info.kind], self._facts, host_grid(shape)
        if len(facts.hosts) != prod(grid) or facts.worker_id not in map(str, range(prod(grid))):
            raise ValueError(f"the cloud does not name the pod's {prod(grid)} hosts and our id")
        geometry = Geometry(
            shape=shape[: 3 if tpu.cubes else 2],
            accelerator_type=tpu.accelerator_type(shape),
            host_bounds=grid,
            chip_bounds=HOST_BLOCK,
            wrap=tpu.wrap(shape),
        )
        variables = for_probe(geometry, facts.hosts, int(facts.worker_id))
        log.info("measuring the coordinates, with all the pod's hosts")
        probe = ToolProcess[ChipCoordinates](
            "tpu_probe", ChipCoordinates, variables | self._wiring()
        )
        try:
            answer = await probe.ask(None, self._settings.probe_timeout)
        finally:
            await probe.close()
        place = coordinates.place_of(answer.chips)
        if any(at >= side for at, side in zip(place, grid, strict=True)):
            raise ValueError(f"{list(place)} is outside a pod of {self.info.pod_topology}")
        return place

    def _wiring(self) -> Variables:
        """How the cloud says that the whole pod is wired, which overrides our own rule for it."""
        told = {
            "TPU_TOPOLOGY_WRAP": self._facts.wrap,
            "TPU_TOPOLOGY_ALT": self._facts.twisted,
            "ENABLE_ICI_RESILIENCY": self._facts.resilient,
        }
        return {name: value for name, value in told.items() if value}


async def _watch_notices(metadata: MetadataClient, leave: Callable[[str], None]) -> None:
    while not (reason := await asyncio.to_thread(cloud.notice, metadata)):
        await asyncio.sleep(NOTICE_INTERVAL_S)
    leave(reason)
    await asyncio.Event().wait()  # To return would end the executor before it has drained.


def find_tpus(
    settings: ExecutorSettings, pci: Sequence[PciDevice], warnings: list[str]
) -> TpuHardware | None:
    """The host's TPU chips, if it has any. Adds to `warnings` what is wrong with its set-up.

    Chips are known by their PCI device ids, since network cards also have Google's vendor id and
    files in /dev/vfio.
    """
    found = {device: kind for device in pci if (kind := _kind(device))}
    if not found:
        if named := os.environ.get("TPU_ACCELERATOR_TYPE"):
            warnings.append(
                f"TPU_ACCELERATOR_TYPE is {named[:80]}, but no PCI device is a TPU that Podyard "
                f"knows ({', '.join(TPUS)})"
            )
        return None
    if len(kinds := sorted(set(found.values()))) > 1:
        raise InvalidInput(f"this host has TPU chips of several kinds: {', '.join(kinds)}")
    tpu = TPUS[kinds[0]]
    # A v7x chip is two PCI functions of one address.
    chips = len({device.address.rpartition(".")[0] for device in found})
    metadata = MetadataClient.at(settings.metadata_address, os.environ)
    facts = _pod_facts(tpu, metadata, warnings)
    shape = _shape(tpu, facts.topology)
    info = host_info(
        settings,
        platform="tpu",
        kind=tpu.kind,
        device_name=tpu.device_names[0],
        chips=chips,
        devices_per_chip=tpu.devices_per_chip,
        device_memory_gb=tpu.memory_gb / tpu.devices_per_chip,
        pod=_pod_name(facts) or settings.name,
        pod_topology=tpu.format(shape) if shape else None,
    )
    if info.pod_topology and not info.coordinates:
        info = structs.replace(info, coordinates=coordinates.load(settings.dir, info))
    device_files = _device_files(settings.sysroot, tpu, list(found))
    warnings += _setup_warnings(info, device_files)
    mode = sysfs.read(settings.sysroot / _HUGE_PAGES)
    if mode and "[always]" not in mode and tpu.kind not in _WITHOUT_HUGE_PAGES:
        warnings.append(
            "transparent huge pages are off, so libtpu is slower to start and stop at every "
            f"recovery; as root, run: echo always > /{_HUGE_PAGES}"
        )
    return TpuHardware(info, settings, warnings, facts, metadata, device_files)


def _kind(device: PciDevice) -> str | None:
    if device.vendor != _GOOGLE:
        return None
    return _KINDS.get(device.device) or _KINDS.get(f"{device.device}/{device.subsystem}")


def _device_files(root: Path, tpu: Tpu, devices: Sequence[PciDevice]) -> list[Path]:
    if tpu.kind in _WITH_OWN_DRIVER:
        return [root / f"dev/accel{index}" for index in range(len(devices))]
    return [root / "dev/vfio" / device.iommu_group for device in devices if device.iommu_group]


def _pod_facts(tpu: Tpu, metadata: MetadataClient | None, warnings: list[str]) -> PodFacts:
    """Asks the variables, then the metadata service. What does not fit the chips is ignored."""

    def if_plausible(facts: PodFacts, source: str) -> PodFacts:
        named = facts.accelerator_type
        if named and canonical_kind(named.rpartition("-")[0]) != tpu.kind:
            warnings.append(f"ignoring {source}: {named[:80]} is not a {tpu.kind}")
        elif facts.topology and not _shape(tpu, facts.topology):
            warnings.append(f"ignoring {source}: {tpu.kind} has no {facts.topology[:80]}")
        else:
            return facts
        return PodFacts()

    facts = if_plausible(cloud.facts_from_environment(os.environ), "the TPU_ variables")
    if metadata and not (facts.topology and facts.hosts):
        told = if_plausible(cloud.facts_from_metadata(metadata), "the metadata service")
        return told if told.accelerator_type else facts
    return facts


def _shape(tpu: Tpu, topology: str) -> Sides | None:
    if not re.fullmatch(r"\d{1,4}(x\d{1,4}){1,2}", topology):
        return None
    # Bounds have three sides, even on a flat pod.
    return tpu.legal(topology) or tpu.legal(topology.removesuffix("x1"))


def _pod_name(facts: PodFacts) -> str:
    """A name that all of this pod's hosts arrive at, and no other; empty if the cloud is silent."""
    if re.fullmatch(r"[A-Za-z0-9_-]{1,63}", facts.name):
        return facts.name
    if facts.name or len(facts.hosts) > 1:
        return "tpu-" + xxhash.xxh32_hexdigest(repr((facts.name, sorted(facts.hosts))).encode())
    return ""


def _setup_warnings(info: HostInfo, device_files: Sequence[Path]) -> Iterator[str]:
    install = "pip install 'podyard[tpu]'"
    if not is_installed("libtpu"):
        yield f"this host has TPU chips, but libtpu is missing, so JAX cannot use them: {install}"
    if not is_installed("tpu_info"):
        yield f"tpu-info is missing, so there are no duty cycle or memory metrics: {install}"
    if closed := [
        n for n in device_files if not os.access(n, os.R_OK | os.W_OK, effective_ids=True)
    ]:
        yield f"{closed[0]} is missing, or this user may not open it"
    if info.pod_topology is None:
        yield (
            "the shape of this host's pod is not known, so it joins no slice of several hosts "
            "unless the topology file or --pod-topology gives it"
        )
    elif prod(parse_shape(info.pod_topology)) > info.chips and _is_loopback(info.address):
        yield f"the pod's other hosts cannot reach {info.address}: give --address"


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"
