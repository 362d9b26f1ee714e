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
from podyard_executor.common.protocol import Write
from podyard_executor.common.slots import Slot, holding
from podyard_executor.processes.pipes import OnLine, Pipes
from podyard_executor.processes.process_tree import exit_by_code
from podyard_executor.processes.templates import Template
from podyard_proto.hosts import Checkpoint, Cut, Save

log = logging.getLogger(__name__)

_RETRY_S = 2.0


class Saver:
    """Writes one job's pinned slots as checkpoints, one at a time, and prunes old checkpoints.

    A slot is pinned by the worker, when a periodic checkpoint is due, or by an order from
    membership. A written checkpoint is reported in heartbeats, and counts once membership has
    logged it. Membership then tells one host which checkpoints are kept, and that host prunes the
    rest.
    """

    def __init__(
        self,
        folder: str,
        host: str,
        slots: Sequence[Slot],
        on_line: OnLine,
        template: Callable[[], Awaitable[Template]],
        changed: Callable[[], None],
        unpinned: Callable[[int], None],
    ) -> None:
        """`template` gives a template to fork writers from. `changed` asks for a heartbeat, and
        `unpinned` is called with each slot that may be overwritten again.
        """
        self._folder, self._host, self._slots, self._on_line = folder, host, slots, on_line
        self._template, self._changed, self._unpinned = template, changed, unpinned
        self._wake = asyncio.Event()
        self._order: Save | None = None
        self._kept: Sequence[Checkpoint] = ()
        #: The slots that must not change, and what each is to become.
        self.pinned: dict[int, Save] = {}
        #: The newest checkpoints that this host has written.
        self.written: collections.deque[Checkpoint] = collections.deque(maxlen=8)
        #: Why the last write failed; empty if it did not.
        self.error = ""
        #: The path of the newest kept checkpoint at the time of the last pruning.
        self.pruned = ""
        #: When a slot was last pinned.
        self.saved_at = time.monotonic()

    def follow(self, order: Save | None, kept: Sequence[Checkpoint]) -> None:
        """Take in membership's order to save, if any, and its list of the checkpoints to keep."""
        if order != self._order and order is not None:
            slot = self._slot_for(order)
            if slot is not None and not any(self._fulfils(done, order) for done in self.written):
                self.pin(slot, order.generation, order.cut)
        self._order, self._kept = order, kept
        self._wake.set()

    def pin(self, slot: int, generation: int, cut: Cut | None = None) -> None:
        """Queue a slot to be written. It must not change until `unpinned` is called with it."""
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
            self._on_line(self.error, "podyard")
            await _remove_quietly(checkpoint_paths.discard, path)
            self._changed()
            if self._order and self._order.step == save.step == self._slots[slot].step:
                # Membership waits for this checkpoint, so the slot stays pinned and is tried again
                # for as long as the order stands.
                await asyncio.sleep(_RETRY_S)
                if self._order:
                    return
        else:
            self.error = ""
            self.written.append(Checkpoint(save.step, save.generation, path))
        del self.pinned[slot]
        self._unpinned(slot)
        self._changed()

    async def _write(self, order: Write) -> str:
        """Have a forked child write the checkpoint. Returns why it failed; empty if it did not."""
        try:
            template = await self._template()
            pipes = Pipes(lambda text, _: log.debug(text))
            child = await template.fork(pipes)
        except OSError as error:
            return str(error)
        try:
            child.send(order)
            async for _ in child.messages():
                pass
        finally:
            await pipes.drain()
        if child.reported_exit:
            return child.reported_exit.detail
        return f"its writer {exit_by_code(child.code).detail}"

    async def _prune(self, kept: Sequence[Checkpoint]) -> None:
        await _remove_quietly(lambda folder: checkpoint_paths.prune(folder, kept), self._folder)
        self.pruned = kept[-1].path
        self._changed()

    def _slot_for(self, order: Save) -> int | None:
        """The slot that holds the ordered snapshot, or a part of it."""
        if order.cut is None:
            return holding(self._slots, order.step)
        wanted = order.step, order.cut.generation
        parts = enumerate(slot.part for slot in self._slots)
        return next(
            (i for i, part in parts if part and (part.step, part.generation) == wanted), None
        )

    @staticmethod
    def _fulfils(checkpoint: Checkpoint, save: Save) -> bool:
        return (save.step, save.generation) == (checkpoint.step, checkpoint.generation)


async def _remove_quietly(remove: Callable[[str], None], path: str) -> None:
    """Call `remove` in a thread, and only log a failure, which costs nothing but space."""
    try:
        await asyncio.to_thread(remove, path)
    except Exception as error:  # Each kind of storage has errors of its own.
        log.warning("cannot remove checkpoints", extra={"path": path, "error": repr(error)})
