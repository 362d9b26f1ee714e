"""Writing a job's snapshots as checkpoints, and removing the old ones.

A child of the template does the writing, so a checkpoint neither slows a step nor holds up the
next generation, and a job with no worker can still be saved. The host whose slot is pinned for a
checkpoint is its lead. The job's other hosts each write a share, when the lead's writer asks.
"""

import asyncio
import collections
import contextlib
import logging
import signal
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence

from podyard_executor.common import checkpoint_paths, share_requests
from podyard_executor.common.protocol import Scored, ShareRequest, Transferring, Write
from podyard_executor.common.snapshot_slots import Slot, holding
from podyard_executor.processes.pipes import OnLine, Pipes
from podyard_executor.processes.process_tree import exit_by_code
from podyard_executor.processes.templates import ForkedChild, Template
from podyard_proto.hosts import Checkpoint, Cut, Peer, Save
from podyard_proto.limits import MIB
from podyard_shared import storage

log = logging.getLogger(__name__)

#: The pause before an ordered checkpoint is tried again, which doubles with each failure.
_RETRY_S, _LONGEST_RETRY_S = 1.0, 8.0
#: A writer has hung if it is silent for this long, plus the time of its transfer at this rate.
_SILENCE_S = 60.0
_SLOWEST_BYTES_PER_S = MIB
#: How long a snapshot that the lead has already sealed may take to be sealed here.
_SEALING_S = 10.0

_OnScore = Callable[[float], None]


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
        environment: Mapping[str, str],
        host: str,
        slots: Sequence[Slot],
        on_line: OnLine,
        template: Callable[[], Awaitable[Template]],
        changed: Callable[[], None],
        set_pinned: Callable[[int, bool], None],
    ) -> None:
        """`environment` has the job's credentials. `template` gives a template to fork writers
        from, `changed` asks for a heartbeat, and `set_pinned` tells the worker of a slot.
        """
        self._folder, self._host, self._slots, self._on_line = folder, host, slots, on_line
        self._template, self._changed, self._set_pinned = template, changed, set_pinned
        self._environment = environment
        self._wake = asyncio.Event()
        self._order: Save | None = None
        self._kept: Sequence[Checkpoint] = ()
        self._failures = 0
        #: The slots that other hosts' checkpoints need, once for each.
        self._lent: list[int] = []
        #: The hosts of the newest generation. Each has all of a state that is not sharded.
        self.peers: Sequence[Peer] = ()
        #: For a command: writes a snapshot to its script's own folder, and returns the path.
        self.write_for_script: Callable[[Save], Awaitable[str]] | None = None
        #: The slots that this host is to lead a checkpoint of, and what each is to become.
        self.pinned: dict[int, Save] = {}
        #: The newest checkpoints that this host has written.
        self.written: collections.deque[Checkpoint] = collections.deque(maxlen=8)
        #: Why the last write failed; empty if it did not.
        self.error = ""
        #: The path of the newest kept checkpoint at the time of the last pruning.
        self.pruned = ""
        #: When a slot was last pinned.
        self.saved_at = time.monotonic()

    @property
    def in_use(self) -> set[int]:
        """The slots that must not change."""
        return {*self.pinned, *self._lent}

    @property
    def is_busy(self) -> bool:
        """Whether a checkpoint needs this host, and is not known to fail."""
        return bool(self._lent or (self.pinned and not self._failures))

    def follow(self, order: Save | None, kept: Sequence[Checkpoint]) -> None:
        """Take in membership's order to save, if any, and its list of the checkpoints to keep."""
        if order != self._order and order is not None:
            slot = self._slot_for(order)
            if slot is not None and not any(self._fulfils(done, order) for done in self.written):
                self.pin(slot, order.generation, order.cut)
        self._order, self._kept = order, kept
        self._wake.set()

    def pin(self, slot: int, generation: int, cut: Cut | None = None) -> None:
        """Queue a slot to be written. It must not change until it is unpinned."""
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

    async def write_share(
        self, request: ShareRequest, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Write this host's share of a peer's checkpoint. Returns once that peer is done."""
        lent: list[int] = []

        async def write() -> str:
            deadline = time.monotonic() + _SEALING_S
            while (slot := self._slot_for_share(request)) is None:
                if time.monotonic() > deadline or any(s.step >= request.step for s in self._slots):
                    return "it does not have that snapshot"
                await asyncio.sleep(0.02)
            lent.append(slot)
            self._lent.append(slot)
            if not request.cut:  # Every worker keeps its parts of a snapshot that the lead pins.
                self._set_pinned(slot, True)
            path = str(self._locate() / request.name)
            return await self._write(Write(slot, path, request.cut, share=request))

        writing = asyncio.create_task(write())
        try:
            await share_requests.report(writing, reader, writer)
        finally:
            writing.cancel()
            for slot in lent:
                self._lent.remove(slot)
                self._release(slot)

    async def _save(self, slot: int, save: Save) -> None:
        name = checkpoint_paths.checkpoint_name(save, self._host)
        path = str(self._locate() / name)
        scores: list[float] = []
        if self.write_for_script:
            try:
                path, cause = await self.write_for_script(save), ""
            except OSError as error:
                cause = str(error)
        else:
            order = Write(slot, path, save.cut, self._helpers(save))
            cause = await self._write(order, scores.append)
        if cause:
            self.error = f"cannot write the checkpoint of step {save.step} on {self._host}: {cause}"
            self._on_line(self.error, "podyard")
            self._failures += 1
            self._changed()
            await self._remove_quietly(lambda folder: checkpoint_paths.discard(folder / name))
            if self._order and self._order.step == save.step == self._slots[slot].step:
                # Membership waits for this checkpoint, so the slot stays pinned and is tried again
                # for as long as the order stands.
                await asyncio.sleep(min(_RETRY_S * 2 ** (self._failures - 1), _LONGEST_RETRY_S))
                if self._order:
                    return
        else:
            self.error = ""
            self.written.append(Checkpoint(save.step, save.generation, path, *scores))
        self._failures = 0
        del self.pinned[slot]
        self._release(slot)
        self._changed()

    def _helpers(self, save: Save) -> tuple[Peer, ...]:
        holders = [peer for part in save.cut.holders for peer in part] if save.cut else self.peers
        return tuple(peer for peer in dict.fromkeys(holders) if peer.host != self._host)

    def _release(self, slot: int) -> None:
        if slot not in self.in_use:
            self._set_pinned(slot, False)

    async def _write(self, order: Write, on_score: _OnScore = lambda _: None) -> str:
        """Have a forked child do the writing. Returns why it failed; empty if it did not."""
        try:
            template = await self._template()
            pipes = Pipes(lambda text, _: log.info(text))
            child = await template.fork(pipes)
        except OSError as error:
            return str(error)
        try:
            child.send(order)
            return await _watch(child, on_score)
        finally:
            child.signal(signal.SIGKILL)
            await pipes.drain()

    async def _prune(self, kept: Sequence[Checkpoint]) -> None:
        pruning = self._remove_quietly(lambda folder: checkpoint_paths.prune(folder, kept))
        with contextlib.suppress(TimeoutError):  # It may go on behind the next checkpoint.
            await asyncio.wait_for(pruning, _SILENCE_S)
        self.pruned = kept[-1].path
        self._changed()

    def _locate(self) -> storage.Location:
        return storage.locate(self._folder, self._environment)

    async def _remove_quietly(self, remove: Callable[[storage.Location], None]) -> None:
        """Call `remove` in a thread, and only log a failure, which costs nothing but space."""
        try:
            await asyncio.to_thread(remove, self._locate())
        except (OSError, ValueError) as error:
            extra = {"path": self._folder, "error": repr(error)}
            log.warning("cannot remove checkpoints", extra=extra)

    def _slot_for_share(self, request: ShareRequest) -> int | None:
        headers = enumerate(slot.header() for slot in self._slots)
        return next((i for i, header in headers if header and request.is_of(header)), None)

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


async def _watch(writer: ForkedChild, on_score: _OnScore) -> str:
    """Wait until a writer has ended or hung. Returns why it failed; empty if it did not."""
    loop, allowed_s = asyncio.get_running_loop(), _SILENCE_S
    try:
        async with asyncio.timeout(allowed_s) as timeout:
            async for message in writer.messages():
                if isinstance(message, Transferring):
                    allowed_s = _SILENCE_S + message.nbytes / _SLOWEST_BYTES_PER_S
                    timeout.reschedule(loop.time() + allowed_s)
                elif isinstance(message, Scored):
                    on_score(message.score)
    except TimeoutError:
        if not writer.reported_exit:
            return f"its writer hung, and was timed out after {allowed_s:.0f} s"
    if writer.reported_exit:
        return writer.reported_exit.detail
    return f"its writer {exit_by_code(writer.code).detail}"
