"""Compiling a program for the next size down and up, while it runs at this one.

Only XLA for CPU can compile for devices that a process does not have while another process runs
the job. On TPU and GPU a size is compiled when it is first used, and kept from then on.
"""

import asyncio
import logging
import signal

from podyard_executor.common.protocol import Compile, Loaded
from podyard_executor.job.workers import Worker
from podyard_executor.processes.output import Pipes
from podyard_executor.processes.templates import Template
from podyard_proto.inventory import HostInfo
from podyard_proto.job import JobSpec

log = logging.getLogger(__name__)


class Precompiler:
    def __init__(self, spec: JobSpec, host: HostInfo) -> None:
        self._elastic, self._host = spec.elastic, host
        self._generation = 0
        self._tried: set[int] = set()
        self._waiting: asyncio.Queue[tuple[Template, Compile]] = asyncio.Queue()

    def consider(self, worker: Worker, template: Template, loaded: Loaded) -> None:
        elastic, generation = self._elastic, worker.generation
        if not elastic or self._host.platform != "cpu" or generation.number == self._generation:
            return
        self._generation, size = generation.number, len(generation.members)
        each = len(worker.share.chips) * self._host.devices_per_chip
        most = min(loaded.max_devices or 0, (size + 1) * each)
        counts = loaded.device_counts or range(2, most + 1)  # One device reduces nothing.
        sizes = [count // each for count in counts if count % each == 0]
        smaller = [other for other in sizes if elastic.min_workers <= other < size][-1:]
        larger = [other for other in sizes if size < other <= elastic.max_workers][:1]
        # The others fetch from these. The job may be shrinking because rank 0 is lost.
        for other in {0: smaller + larger, 1: smaller}.get(worker.rank, []):
            if other not in self._tried:
                self._tried.add(other)
                self._waiting.put_nowait((template, Compile(other * each, generation.threads)))

    async def run(self) -> None:
        """A failure costs only time: the workers of that size will compile for themselves."""
        while True:
            template, order = await self._waiting.get()
            pipes = Pipes(lambda text, _: log.debug(text))
            try:
                child = await template.fork(pipes)
            except OSError:
                continue
            try:
                child.send(order)
                async for _ in child.news():
                    pass
            finally:
                child.signal(signal.SIGKILL)
                await pipes.drain()
            outcome = child.said.kind if child.said else "killed"
            log.info("compiled ahead", extra={"devices": order.devices, "outcome": outcome})
