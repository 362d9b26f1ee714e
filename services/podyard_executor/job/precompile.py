"""Compiling a program for the next size down and up, while it runs at this one.

Only XLA for CPU can compile for devices that a process does not have while another process runs
the job. On TPU and GPU a size is compiled when it is first used, and kept from then on.
"""

import asyncio
import logging
import signal

from podyard_executor.common.protocol import Compile, Loaded
from podyard_executor.job.worker_handle import WorkerHandle
from podyard_executor.processes.pipes import Pipes
from podyard_executor.processes.templates import Template
from podyard_proto.inventory import HostInfo
from podyard_proto.job import JobSpec

log = logging.getLogger(__name__)


class Precompiler:
    """Chooses the sizes for which this host compiles ahead, and compiles them one at a time."""

    def __init__(self, spec: JobSpec, host: HostInfo) -> None:
        self._elastic, self._host = spec.elastic, host
        self._generation = 0
        self._tried: set[int] = set()
        self._waiting: asyncio.Queue[tuple[Template, Compile]] = asyncio.Queue()

    def consider(self, worker: WorkerHandle, template: Template, loaded: Loaded) -> None:
        """Queue the sizes next to the worker's generation's, once for each generation."""
        elastic, generation = self._elastic, worker.generation
        if not elastic or self._host.platform != "cpu" or generation.number == self._generation:
            return
        self._generation, size = generation.number, len(generation.members)
        devices_per_worker = len(worker.share.chips) * self._host.devices_per_chip
        most = min(loaded.max_devices or 0, (size + 1) * devices_per_worker)
        counts = loaded.device_counts or range(2, most + 1)  # One device reduces nothing.
        sizes = [count // devices_per_worker for count in counts if count % devices_per_worker == 0]
        smaller = [other for other in sizes if elastic.min_workers <= other < size][-1:]
        larger = [other for other in sizes if size < other <= elastic.max_workers][:1]
        # Rank 0 compiles both sizes, and the other hosts fetch from it. Rank 1 compiles the smaller
        # one too, since the loss of rank 0 may be why the job shrinks.
        for other in {0: smaller + larger, 1: smaller}.get(worker.rank, []):
            if other not in self._tried:
                self._tried.add(other)
                self._waiting.put_nowait(
                    (template, Compile(other * devices_per_worker, generation.threads))
                )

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
