"""A script's snapshots: the one that its generation may start from, and those that it takes."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import msgspec
import orbax.checkpoint as ocp

from podyard_executor.common import script_files
from podyard_executor.common.protocol import WriteStep
from podyard_executor.common.snapshot_slots import Damaged
from podyard_executor.worker.script import (
    iterators,
    orbax_internals,
    restoring,
    snapshot_format,
    writing,
)
from podyard_executor.worker.script.executor_link import Link
from podyard_executor.worker.script.snapshot_format import SnapshotContents, Unsupported
from podyard_executor.worker.script.votes import ScriptGang, Votes
from podyard_executor.worker.snapshots import sharded_format
from podyard_executor.worker.snapshots.sharded import ShardedSnapshotter
from podyard_executor.worker.state.arrays import ProgramState
from podyard_proto.hosts import Exit


class ScriptSnapshotter(ShardedSnapshotter):
    """Takes sharded snapshots of a state whose arrays and steps are up to a script."""

    def start_afresh(self) -> None:
        """Drop all snapshots, as the script has gone back to a step before them."""
        self.wait_until_sealed()
        for index, slot in enumerate(self._slots):
            if index not in self._pinned.indices:
                slot.clear()
        self._complete = None

    def _restore(
        self, start: Callable[[ProgramState], None], from_storage: Callable[[], ProgramState]
    ) -> None:
        """The script asks for its state itself, if it wants it."""

    def _part_of_each_rank(self, state: ProgramState) -> Sequence[int]:
        self._own_parts = []  # Its shardings may have changed since the last snapshot.
        return super()._part_of_each_rank(state)


class Recovery:
    """All that a script's managers share: the gang, its votes, and its snapshots.

    All workers make one together, and then make the same calls in the same order.
    """

    def __init__(self, link: Link) -> None:
        self.link, generation = link, link.launch.generation
        self.gang = ScriptGang(generation, link.launch.rank)
        self.votes = Votes(self.gang, link.orders)
        self._snapshotter = ScriptSnapshotter(link.context, self.gang, generation, link.pinned)
        self._snapshotter.restore(_unused, _unused)
        #: The step of the newest snapshot, whichever generation took it.
        self._newest = generation.source.step if generation.source else -1
        #: The snapshot that the generation may start from, until the script saves.
        self._source: tuple[sharded_format.PartReader, SnapshotContents] | None = None
        self._was_restored = False
        #: False once a `save` has had something that snapshots cannot hold.
        self.can_snapshot = True
        if (source := generation.source) and source.cut:
            # Parts follow the order of ranks, so this one most likely has the shards we need.
            nearest = self.gang.rank * len(source.cut.holders) // self.gang.size
            try:
                reader = sharded_format.PartReader(link.context, source.step, source.cut, nearest)
                self._source = reader, snapshot_format.read_contents(reader.state)
            except Damaged as error:
                self._give_up(error)

    @property
    def is_due(self) -> bool:
        """Whether this worker should ask for a snapshot. Rank 0's clock decides for all."""
        return self.gang.rank == 0 and self.can_snapshot and self._snapshotter.is_due

    @property
    def source_directory(self) -> str | None:
        return self._source[1].directory if self._source else None

    def source_step(self, directory: str) -> int | None:
        """The step that can be restored from memory for a manager of this folder."""
        is_there = self._source and self.source_directory == directory
        return self._source[0].state.step if self._source and is_there else None

    def restore(self, manager: Any, items: Any, keywords: Any, args: Any) -> Any:
        """What Orbax's `restore` gives for the source. Raises `Unsupported` on all workers."""
        assert self._source is not None
        reader, table = self._source
        self._was_restored = True
        is_one = orbax_internals.has_one_item(manager, table.has_one_item)
        asked = orbax_internals.args_by_item(manager, items, keywords, args, saving=False)
        asked = asked or dict.fromkeys(table.items)
        if missing := asked.keys() - table.items.keys():
            raise Unsupported(f"{min(missing)} was not saved")
        trees = {
            name: restoring.TreeRestorer(reader.state, table, table.items[name], asked[name])
            for name in asked
            if table.items[name].entries is not None
        }
        restored = {
            name: restoring.restore_files(manager, name, table.items[name], asked[name])
            for name in sorted(asked.keys() - trees.keys())
        }
        try:
            restored |= {name: tree.restore() for name, tree in sorted(trees.items())}
        except Damaged as error:
            self._give_up(error)
        hosts = ", ".join(sorted(reader.peers_read)[:8])
        origin = f"snapshots on {hosts}" if hosts else "this host's snapshot"
        print(f"podyard: restored step {reader.state.step} from {origin}", file=sys.stderr)
        return restored[orbax_internals.DEFAULT_ITEM] if is_one else ocp.args.Composite(**restored)

    def write_source(self, why: object) -> None:
        """Put the source's step in storage, where Orbax can do anything with it."""
        source, context = self.link.launch.generation.source, self.link.context
        assert source is not None and source.cut is not None
        self._was_restored, error = True, ""
        if self.gang.rank == 0:
            print(f"podyard: step {source.step} goes by way of storage: {why}", file=sys.stderr)
            # Orbax counts its operations in each process, so one worker cannot write by itself.
            done = subprocess.run(
                [sys.executable, "-P", "-m", writing.__name__, "/dev/stdin"],
                input=msgspec.json.encode(WriteStep(context, source.step, source.cut)),
                env=script_files.without_devices(os.environ),
                pass_fds=context.slots,
                capture_output=True,
            )
            if done.returncode:
                error = f"cannot write step {source.step}: {done.stderr.decode()[-2000:]}"
        if error := self.gang.gather("written", error, str)[0]:
            raise OSError(error)

    def move_on(self, step: int, stored_step: int | None) -> None:
        """Note a `save`. From the first one on, the source's slots may be used again."""
        if self._source and not self._was_restored and (stored_step or -1) < self._newest:
            self.link.warn(
                "restore",
                f"the script began to save at step {step} with no restore of step {self._newest}, "
                f"which it had saved for {self.source_directory}; so each restart loses its work",
            )
        is_ignored = self._source is not None and not self._was_restored
        is_behind = step < self._newest or (step == self._newest and is_ignored)
        self._source = None
        if is_behind:
            self._snapshotter.start_afresh()
            self._newest = -1

    def snapshot(
        self,
        manager: Any,
        directory: str,
        step: int,
        args: Mapping[str, Any] | Exception,
        custom_metadata: object,
        *,
        is_last: bool,
    ) -> bool:
        """Returns once the arrays may be donated, or for the last, once the snapshot is whole.

        The result is whether there is one.
        """
        if step == self._newest:
            self._snapshotter.wait_until_sealed()
            return self.can_snapshot and not is_last
        try:
            state = snapshot_format.capture(
                manager, self.gang, directory, step, args, custom_metadata
            )
        except Unsupported as error:
            self.can_snapshot = False
            text = f"there are no snapshots, so a failure goes back to a step in storage: {error}"
            self.link.warn("snapshots", text)
            return False
        self._warn_of_iterators(snapshot_format.read_contents(state))
        self._newest = step
        if is_last:
            self._snapshotter.ensure(state)
        else:
            self._snapshotter.begin(state)
            self._snapshotter.wait_until_copied()
        return True

    def close(self) -> None:
        self.votes.close()

    def _warn_of_iterators(self, table: SnapshotContents) -> None:
        for name, item in table.items.items() if self.link.context.spec.elastic else ():
            is_iterator = iterators.saved_size(item.files) is not None
            if is_iterator and not iterators.fits_any_size(item.files, item.outline):
                self.link.warn(
                    "iterator",
                    f"the position of the iterator {name!r} holds only for this number of workers, "
                    f"so a resize will fail the job; {iterators.ADVICE}",
                )

    def _give_up(self, error: Damaged) -> NoReturn:
        """The other workers may have read their parts, so all start again, from an older step."""
        print(f"podyard: {error}", file=sys.stderr)
        self.link.end(Exit("unreadable", str(error), time.time()))
        os._exit(1)


def _unused(*_: object) -> NoReturn:
    raise AssertionError("a script's snapshotter restores nothing")
