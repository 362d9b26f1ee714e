"""Compiling a program for the next size down and up, while it runs at this one.

For CPUs, another process's own devices stand in. For TPUs, libtpu compiles for a slice that is only
described to it. On GPUs a size is compiled when it is first used, and kept from then on.
"""

import asyncio
import logging
import signal
from math import prod

from podyard_executor.common.protocol import Compile, Loaded
from podyard_executor.job.worker_handle import WorkerHandle
from podyard_executor.processes.pipes import Pipes
from podyard_executor.processes.templates import Template
from podyard_proto.hosts import Generation
from podyard_proto.inventory import HostInfo
from podyard_proto.job import JobSpec
from podyard_shared.topology.accelerators import TPUS, canonical_kind

log = logging.getLogger(__name__)


def next_sizes(
    spec: JobSpec, host: HostInfo, generation: Generation, rank: int, loaded: Loaded
) -> list[Compile]:
    """What one rank compiles ahead.

    Rank 0 compiles the next size down and up, and the other hosts fetch from it. Rank 1 compiles
    the smaller one too, since the loss of rank 0 may be why the job shrinks.
    """
    if not spec.elastic or host.platform == "gpu" or rank > 1:
        return []
    per_worker = len(generation.members[rank].share.chips) * host.devices_per_chip
    now = len(generation.members) * per_worker
    # One device reduces nothing, and so has nothing to compile that depends on the size.
    usable = loaded.device_counts or range(2, (loaded.max_devices or 0) + 1)
    sizes = range(spec.elastic.min_workers, spec.elastic.max_workers + 1)
    counts = [size * per_worker for size in sizes if size * per_worker in usable]
    if host.platform == "tpu":
        orders = [o for count in counts if (o := _on_tpus(spec, host, generation, count))]
    else:
        orders = [Compile(count, generation.threads) for count in counts]
    smaller = [order for order in orders if order.devices < now][-1:]
    larger = [order for order in orders if order.devices > now][:1]
    return smaller + larger if rank == 0 else smaller


def _on_tpus(spec: JobSpec, host: HostInfo, generation: Generation, devices: int) -> Compile | None:
    """The likeliest slices with this many devices: the job's own shape, or the most compact."""
    if (tpu := TPUS.get(canonical_kind(host.kind))) is None:
        return None
    chips = devices // host.devices_per_chip
    if spec.resources.topology:
        shapes = [own] if (own := tpu.legal(spec.resources.topology)) else []
    else:
        shapes = [shape for shape in tpu.shapes if prod(shape) == chips]
    if not shapes or chips % prod(shapes[0]):
        return None
    name = f"{tpu.kind}-{tpu.format(shapes[0])}"
    return Compile(devices, generation.threads, name, chips // prod(shapes[0]))


class Precompiler:
    """Chooses the sizes for which this host compiles ahead, and compiles them one at a time."""

    def __init__(self, spec: JobSpec, host: HostInfo) -> None:
        self._spec, self._host = spec, host
        self._generation = 0
        self._tried: set[int] = set()
        self._waiting: asyncio.Queue[tuple[Template, Compile]] = asyncio.Queue()

    def consider(self, worker: WorkerHandle, template: Template, loaded: Loaded) -> None:
        """Queue the sizes next to the worker's generation's, once for each generation."""
        generation = worker.generation
        if generation.number == self._generation:
            return
        self._generation = generation.number
        for order in next_sizes(self._spec, self._host, generation, worker.rank, loaded):
            if order.devices not in self._tried:
                self._tried.add(order.devices)
                self._waiting.put_nowait((template, order))

    async def run(self) -> None:
        """Compile what is queued. If that fails, that size's workers compile for themselves."""
        while True:
            template, order = await self._waiting.get()
            pipes = Pipes(lambda text, _: log.debug(text))
            try:
                child = await template.fork(pipes)
            except OSError:
                continue
            try:
                child.send(order)
                async for _ in child.messages():
                    pass
            finally:
                child.signal(signal.SIGKILL)
                await pipes.drain()
            outcome = child.reported_exit.kind if child.reported_exit else "killed"
            log.info("compiled ahead", extra={"devices": order.devices, "outcome": outcome})
