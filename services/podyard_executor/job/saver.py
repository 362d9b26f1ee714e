"""Writing a job's snapshots as checkpoints, and removing the old ones.

A child of the template does the writing, so a checkpoint neither slows a step nor holds up the
next generation, and a job with no worker can still be saved.
"""

import asyncio
import collections
import logging
import time
from collections.abc import Awaitable, Callable, Sequence

from podyard_executor.common import checkpoint_paths
from podyard_executor.common import slots as snapshots
from podyard_executor.common.protocol import Write
from podyard_executor.common.slots import Slot
from podyard_executor.processes.guarded import exit_by_code
from podyard_executor.processes.output import Output, Pipes
from podyard_executor.processes.templates import Template
from podyard_proto.hosts import Checkpoint, Cut, Save

log = logging.getLogger(__name__)

_RETRY_S = 2.0


class Saver:
    def __init__(
        self,
        folder: str,
        host: str,
        slots: Sequence[Slot],
        output: Output,
        template: Callable[[], Awaitable[Template]],
        changed: Callable[[], None],
        unpinned: Callable[[int], None],
    ) -> None:
        self._folder, self._host, self._slots, self._output = folder, host, slots, output
        self._template, self._changed, self._unpinned = template, changed, unpinned
        self._wake = asyncio.Event()
        self._order: Save | None = None
        self._kept: Sequence[Checkpoint] = ()
        #: The slots that must not change, and what each is to become.
        self.pinned: dict[int, Save] = {}
        self.written: collections.deque[Checkpoint] = collections.deque(maxlen=8)
        self.error = ""
        self.pruned = ""
        self.saved_at = time.monotonic()

    def steer(self, order: Save | None, kept: Sequence[Checkpoint]) -> None:
        if order != self._order and order is not None:
            slot = self._holding(order)
            if slot is not None and not any(self._is(order, done) for done in self.written):
                self.pin(slot, order.generation, order.cut)
        self._order, self._kept = order, kept
        self._wake.set()

    def pin(self, slot: int, generation: int, cut: Cut | None = None) -> None:
        self.pinned.setdefault(slot, Save(self._slots[slot].step, generation, cut))
        self.saved_at = time.monotonic()
        self._wake.set()

    async def run(self) -> None:
        while True:
            self._wake.clear()
            if self._kept and self._kept[-1].path != self.pruned:
                await self._prune(self._kept)
            elif self.pinned:
                await self._save(*next(iter(self.pinned.items())))
            else:
                await self._wake.wait()

    async def _save(self, slot: int, save: Save) -> None:
        path = checkpoint_paths.checkpoint_path(self._folder, save, self._host)
        if cause := await self._write(Write(slot, path, save.cut)):
            self.error = f"cannot write the checkpoint of step {save.step} on {self._host}: {cause}"
            self._output.line(self.error, "podyard")
            await _quietly(checkpoint_paths.discard, path)
            self._changed()
            if self._order and self._order.step == save.step == self._slots[slot].step:
                await asyncio.sleep(_RETRY_S)  # Membership waits for this one.
                if self._order:
                    return
        else:
            self.error = ""
            self.written.append(Checkpoint(save.step, save.generation, path))
        del self.pinned[slot]
        self._unpinned(slot)
        self._changed()

    async def _write(self, order: Write) -> str:
        """Returns why it failed, if it did."""
        try:
            template = await self._template()
            pipes = Pipes(lambda text, _: log.debug(text))
            child = await template.fork(pipes)
        except OSError as error:
            return str(error)
        try:
            child.send(order)
            async for _ in child.news():
                pass
        finally:
            await pipes.drain()
        if child.said:
            return child.said.detail
        return f"its writer {exit_by_code(child.code).detail}"

    async def _prune(self, kept: Sequence[Checkpoint]) -> None:
        await _quietly(lambda folder: checkpoint_paths.prune(folder, kept), self._folder)
        self.pruned = kept[-1].path
        self._changed()

    def _holding(self, order: Save) -> int | None:
        if order.cut is None:
            return snapshots.holding(self._slots, order.step)
        wanted = order.step, order.cut.generation
        parts = enumerate(slot.part for slot in self._slots)
        return next(
            (i for i, part in parts if part and (part.step, part.generation) == wanted), None
        )

    @staticmethod
    def _is(save: Save, checkpoint: Checkpoint) -> bool:
        return (save.step, save.generation) == (checkpoint.step, checkpoint.generation)


async def _quietly(tidy: Callable[[str], None], path: str) -> None:
    """Failing to tidy up costs only space."""
    try:
        await asyncio.to_thread(tidy, path)
    except Exception as error:  # Each kind of storage has errors of its own.
        log.warning("cannot remove checkpoints", extra={"path": path, "error": repr(error)})
