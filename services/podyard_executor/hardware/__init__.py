"""A host's devices, as far as they can be known without opening them."""

import asyncio
import os
from collections.abc import Callable, Iterable

import psutil
from nats.aio.client import Client
from prometheus_client import Metric

from podyard_executor.settings import ExecutorSettings
from podyard_proto.hosts import Generation
from podyard_proto.inventory import HostInfo, Share
from podyard_proto.parsing import parse
from podyard_shared.accelerators import TPUS, canonical_kind


class Hardware:
    def __init__(self, info: HostInfo) -> None:
        self.info = info

    def environment(self, generation: Generation, rank: int) -> dict[str, str | None]:
        """What a worker needs to see exactly its own devices. `None` removes a variable."""
        devices = len(generation.members[rank].share.chips) * self.info.devices_per_chip
        return {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}

    def holders(self, share: Share) -> list[int]:
        """The processes that keep a share's chips from being used again. May block."""
        return []

    async def watch(self, client: Client, leave: Callable[[str], None]) -> None:
        """Runs as long as the executor. `leave` starts a drain, as SIGTERM does."""
        await asyncio.Event().wait()

    def metrics(self) -> Iterable[Metric]:
        return ()


def discover(settings: ExecutorSettings) -> Hardware:
    memory_gb = settings.memory_gb or round(psutil.virtual_memory().total / 2**30, 1)
    kind = canonical_kind(settings.emulate or "cpu")
    each = TPUS[kind].devices_per_chip if kind in TPUS else 1
    chips = 1 if settings.devices is None else settings.devices // each
    described = {
        "name": settings.name,
        "address": settings.address,
        "chips": chips,
        "kind": kind,
        "devices_per_chip": each,
        "pod_topology": settings.pod_topology,
        "coordinates": settings.coordinates,
        "emulated": settings.emulate is not None,
        "device_memory_gb": memory_gb / max(chips, 1),
        "cpu_cores": settings.cpu_cores or os.cpu_count() or 1,
        "memory_gb": memory_gb,
        "pod": settings.pod or "default",
        "rack": settings.rack,
        "zone": settings.zone,
        "price_per_hour": settings.price_per_hour,
    }
    return Hardware(parse(HostInfo, described))
