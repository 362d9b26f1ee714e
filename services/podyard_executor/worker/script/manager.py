"""`podyard.CheckpointManager`: Orbax's manager, with snapshots between its writes to storage."""

import contextlib
import dataclasses
import functools
import json
import operator
import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import jax
import orbax.checkpoint as ocp
from etils import epath

from podyard_executor.common.checkpoint_paths import COMMIT_FILE
from podyard_executor.common.protocol import StepStored
from podyard_executor.worker.script import executor_link, iterators, orbax_internals, restoring
from podyard_executor.worker.script.commit_fence import OUTLINES_FILE, Fence
from podyard_executor.worker.script.script_snapshots import Recovery
from podyard_executor.worker.script.snapshot_format import Item, Unsupported
from podyard_proto.hosts import Exit
from podyard_proto.parsing import InvalidInput

#: As after SIGTERM, so that `python train.py && python export.py` does not go on.
_STOPPED_CODE = 128 + signal.SIGTERM


@dataclasses.dataclass
class _Shared:
    """What the managers of one script have in common."""

    recovery: Recovery
    #: The open manager whose saves are snapshotted, and at which the gang stops.
    owner: "CheckpointManager | None" = None
    #: How many writes to storage its owners have begun.
    writes: int = 0
    #: Whether the script knows that the gang is to stop.
    is_stopping: bool = False


class CheckpointManager(ocp.CheckpointManager):  # type: ignore[misc]
    """Orbax's manager. In a Podyard job it also keeps a recent step in the hosts' memory.

    Call `save` at every step. It writes to storage when the options say so, and otherwise takes a
    snapshot whenever one is cheap. When the script starts again, `latest_step` and `restore` find
    that snapshot. When Podyard stops the job, `save` keeps its step and raises `SystemExit`, at the
    same step on every worker. `all_steps`, `best_step` and retention concern storage alone.
    """

    def __init__(
        self,
        directory: Any,
        checkpointers: Any = None,
        options: Any = None,
        *more: Any,
        **named: Any,
    ) -> None:
        self._shared = _join(options)
        #: Set while Orbax's own code runs, which is to see storage alone and hear of no stop.
        self._in_orbax = threading.local()
        if self._shared is None:
            super().__init__(directory, checkpointers, options, *more, **named)
            return
        recovery = self._shared.recovery
        self._link, self._gang = recovery.link, recovery.gang
        # A job's working folder has another path on each host.
        workspace = os.path.dirname(self._link.context.executables)
        self._name = os.fspath(directory).rstrip("/").removeprefix(workspace)
        #: The step that is on its way to storage.
        self._writing: int | None = None
        folder, options = epath.Path(directory), options or ocp.CheckpointManagerOptions()
        self._fence = Fence(folder, self._link.context.job_id, self._link.launch.generation.number)
        usual = orbax_internals.temporary_path_class(folder, options)
        options = dataclasses.replace(options, temporary_path_class=self._fence.guard(usual))
        if self._link.place == 0:
            if options.create:
                mode = options.file_options.path_permission_mode
                folder.mkdir(parents=True, exist_ok=True, mode=mode)
            self._fence.claim()
        self._gang.barrier("claimed")
        super().__init__(directory, checkpointers, options, *more, **named)
        self._agree_on_steps()
        if recovery.source_step(self._name) is not None:
            self._shared.owner = self._shared.owner or self
        self._link.declare(has_manager=True)
        self._link.after_step.append(lambda _: self._report_finished_write())
        self._link.at_exit.append(self._report_finished_write)

    def latest_step(self) -> int | None:
        """The newest step in storage, or until the first `save`, in the snapshots if that is newer.

        After that it is Orbax's own answer, by which scripts tell whether a step has been written.
        """
        stored: int | None = super().latest_step()
        held = None if self._is_in_orbax else self._held_step()
        return max((step for step in (stored, held) if step is not None), default=None)

    def restore(
        self,
        step: int | None,
        items: Any = None,
        restore_kwargs: Any = None,
        directory: Any = None,
        args: Any = None,
    ) -> Any:
        """Restore a step from the snapshots if they hold it, and otherwise from storage."""
        if self._shared is None or directory is not None:
            return super().restore(step, items, restore_kwargs, directory, args)
        recovery = self._shared.recovery
        recovery.votes.restored()
        step = self.latest_step() if step is None else step
        if step is not None and step == self._held_step():
            try:
                return recovery.restore(self, items, restore_kwargs, args)
            except Unsupported as error:
                self._store_held_step(step, error)
        with self._waiting():
            return self._restore_stored(step, items, restore_kwargs, args)

    def save(
        self,
        step: int,
        items: Any = None,
        save_kwargs: Any = None,
        metrics: Any = None,
        force: bool | None = False,
        args: Any = None,
        custom_metadata: Any = None,
    ) -> bool:
        """Returns whether the step is being written to storage, as Orbax's own does."""
        write = functools.partial(super().save, step, items, save_kwargs, args=args)
        if custom_metadata is not None:
            write = functools.partial(write, custom_metadata=custom_metadata)
        shared = self._shared
        if shared is None or (items is None and args is None):
            return bool(write(metrics=metrics, force=force))
        step, recovery = operator.index(step), shared.recovery
        by_item = functools.partial(self._args_by_item, items, save_kwargs, args)
        if not self._take_charge():
            self._link.warn(
                "managers",
                f"two managers save at once, and the one of {self.directory} has no snapshots; all "
                "that the script needs in order to go on must be in the other",
            )
            return self._write(write, step, by_item, metrics, force)
        if self._link.has_ended:
            raise SystemExit(_STOPPED_CODE)  # A `finally` may try to save a step of its own.
        self._link.saw_save(step)
        recovery.move_on(step, super().latest_step())
        if self._report_finished_write() and recovery.is_due:
            recovery.votes.ask_for_snapshot(shared.writes)
        decision = recovery.votes.decide(step, shared.writes)
        is_written = self._write(write, step, by_item, metrics, force)
        # While a step is on its way to storage, no snapshot may overtake it: a restart from there
        # would leave the folder without a step that the options ask for.
        if decision.stop or (decision.snapshot and not is_written):
            with self._waiting():
                self._link.steps.read()
                self._link.enter_saving()
                is_held = recovery.can_snapshot and recovery.snapshot(
                    self, self._name, step, by_item(), custom_metadata, is_last=decision.stop
                )
                if decision.stop:
                    self._leave(write, step, by_item, store=decision.store or not is_held)
        return is_written

    def should_save(self, step: int) -> bool:
        """As Orbax's own, and also true at the step at which Podyard stops the job."""
        with self._orbax_running():
            is_due = bool(super().should_save(step))
        return self._stops_at(step) or is_due

    def reached_preemption(self, step: int) -> bool:
        """Whether Podyard stops the job at this step. The script's next `save` is then its last."""
        return self._stops_at(step) or bool(super().reached_preemption(step))

    def metadata(self, step: int | None = None) -> Any:
        if step is not None and step == self._held_step():
            self._store_held_step(step, "the script asks for its metadata")
        return super().metadata(step)

    def wait_until_finished(self) -> None:
        if self._shared is None or self._is_in_orbax or self._writing is None:
            super().wait_until_finished()
            return
        with self._waiting():
            super().wait_until_finished()
        self._report_finished_write()

    def close(self) -> None:
        if self._shared and self._shared.owner is self:
            self._shared.owner = None
            self._link.declare(is_watched=False)
        self.wait_until_finished()
        super().close()

    @property
    def _is_in_orbax(self) -> bool:
        return getattr(self._in_orbax, "now", False)

    @contextlib.contextmanager
    def _orbax_running(self) -> Iterator[None]:
        before, self._in_orbax.now = self._is_in_orbax, True
        try:
            yield
        finally:
            self._in_orbax.now = before

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        """Count a block as saving, so that it is neither goodput nor a hang."""
        self._link.enter_saving()
        try:
            yield
        finally:
            self._link.steps.carry_on()

    def _held_step(self) -> int | None:
        return self._shared.recovery.source_step(self._name) if self._shared else None

    def _agree_on_steps(self) -> None:
        """Make sure that every worker sees the same steps in storage."""
        for attempt in range(5):
            if len(set(self._gang.gather("steps", json.dumps(self.all_steps()), str))) == 1:
                return
            time.sleep(0.1 * 2**attempt)  # A network's file system may show a new step late.
            self.reload()
        raise InvalidInput(
            f"the workers see different steps in {self.directory}; it must be shared storage"
        )

    def _take_charge(self) -> bool:
        """Become the manager whose saves count, unless another is. Returns whether this one is."""
        assert self._shared is not None
        if self._shared.owner is None:
            self._shared.owner = self
            self._shared.recovery.votes.restored()  # Its steps may be numbered afresh.
        if self._shared.owner is self and not self._link.role.saves:
            self._link.declare(saves=True)
            is_main = threading.current_thread() is threading.main_thread()
            if is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
                signal.signal(signal.SIGTERM, lambda *_: self._link.orders.request_stop(store=True))
        return self._shared.owner is self

    def _stops_at(self, step: int) -> bool:
        is_scripts = not (self._is_in_orbax or orbax_internals.is_finishing_thread())
        if self._shared is None or not is_scripts or not self._take_charge():
            return False
        self._link.saw_save(step := operator.index(step))
        if stops := self._shared.recovery.votes.reach(step):
            self._shared.is_stopping = True
        return stops

    def _args_by_item(self, items: Any, keywords: Any, args: Any) -> Mapping[str, Any] | Exception:
        """An error is returned, for all workers to agree on."""
        try:
            found: Mapping[str, Any] = orbax_internals.args_by_item(
                self, items, keywords, args, saving=True
            )
        except Exception as error:
            return error
        return found

    def _write(self, write: Any, step: int, by_item: Any, metrics: Any, force: bool | None) -> bool:
        """Let Orbax save the step if its options say so. Returns whether it does."""
        assert self._shared is not None

        def begin(folder: Any) -> bool:
            self._report_stored()
            self._link.steps.read()  # No step before this one is taken again.
            self._link.enter_saving()
            self._fence.outlines = self._outlines_of(by_item())
            return self._fence.begin(folder) if self._link.place == 0 else True

        try:
            if self._writing is not None:
                self._link.enter_saving()  # Orbax may have to wait for that write.
            with self._orbax_running(), orbax_internals.before_writing(self, begin):
                is_written = bool(write(metrics=metrics, force=force))
        finally:
            self._link.steps.carry_on()
        if is_written and self._shared.owner is self:
            self._shared.writes += 1
            self._writing = step
        return is_written

    def _outlines_of(self, args: Mapping[str, Any] | Exception) -> dict[str, str]:
        items = {} if isinstance(args, Exception) else args
        own = {name: iterators.outline(getattr(a, "item", None)) for name, a in items.items()}
        every = self._gang.gather("outlines", own, dict[str, str])
        common = {name: iterators.common_outline([o.get(name, "") for o in every]) for name in own}
        return {name: outline for name, outline in common.items() if outline}

    def _report_finished_write(self) -> bool:
        """Returns whether no write is under way."""
        if self._writing is not None and not self.is_saving_in_progress():
            self._report_stored()
        return self._writing is None

    def _report_stored(self) -> None:
        """Tell the executor that the last write is over, unless it failed or was not retained."""
        step, self._writing = self._writing, None
        if self._link.place == 0 and step is not None and step in self.all_steps():
            folder = orbax_internals.step_folder(self, step)
            if folder.exists() and ocp.utils.is_checkpoint_finalized(folder):
                self._link.channel.send(StepStored(step, str(folder)))

    def _leave(self, write: Any, step: int, by_item: Any, *, store: bool) -> NoReturn:
        """Finish with storage, wait for the other workers, and end the script."""
        assert self._shared is not None
        # A script that was told of the stop expects the save that follows to be in storage.
        wishes = self._gang.gather("leaving", store or self._shared.is_stopping, bool)
        if any(wishes) and step not in self.all_steps():
            # With no metrics, the step cannot take the place of one of the best.
            self._write(write, step, by_item, None, force=True)
        self.wait_until_finished()
        self._gang.barrier("parting")
        self._link.end(Exit("stopped", time=time.time()))
        raise SystemExit(_STOPPED_CODE)

    def _store_held_step(self, step: int, why: object) -> None:
        assert self._shared is not None
        if step not in self.all_steps():
            self._shared.recovery.write_source(why)
            self.reload()
            self._agree_on_steps()

    def _restore_stored(self, step: int | None, items: Any, keywords: Any, args: Any) -> Any:
        """Orbax's own restore, except for iterators that another number of workers saved."""
        is_stored = step in self.all_steps() and step is not None
        resized = {}
        if is_stored and (isinstance(args, ocp.args.Composite) or isinstance(items, Mapping)):
            assert step is not None
            folder = orbax_internals.step_folder(self, step)
            if not orbax_internals.has_one_item(self, (folder / "default").exists()):
                asked = orbax_internals.args_by_item(self, items, keywords, args, saving=False)
                for name in sorted(asked):
                    if item := _resized_iterator(folder, name):
                        resized[name] = restoring.restore_files(self, name, item, asked.pop(name))
        with self._orbax_running():
            if not resized:
                return super().restore(step, items, keywords, None, args)
            rest = super().restore(step, args=ocp.args.Composite(**asked)) if asked else {}
        return ocp.args.Composite(**dict(rest.items()), **resized)


def _resized_iterator(folder: Any, name: str) -> Item | None:
    """A stored item, if it is the position of an iterator for another number of processes."""
    paths = list((folder / name).iterdir()) if (folder / name).exists() else []
    paths = [path for path in paths if path.name != COMMIT_FILE]
    if iterators.saved_size({path.name: b"" for path in paths}) in (None, jax.process_count()):
        return None
    noted = folder / OUTLINES_FILE
    outline = json.loads(noted.read_text()).get(name, "") if noted.exists() else ""
    return Item("", files={path.name: path.read_bytes() for path in paths}, outline=outline)


_shared: _Shared | None = None


def _join(options: Any) -> _Shared | None:
    """What a new manager shares with the script's others; `None` if it is to be Orbax's alone."""
    global _shared
    found = executor_link.connect()
    if found is None or (options and options.read_only):
        return None
    size = len(found.launch.generation.members)
    several = options.multiprocessing_options if options else ocp.options.MultiprocessingOptions()
    if several.primary_host is None or len(several.active_processes or range(size)) != size:
        return None  # Not all workers take part in this manager's calls.
    if jax.process_count() != size or (size > 1 and not executor_link.is_distributed()):
        found.warn(
            "snapshots",
            f"there are no snapshots, since the {size} workers have not all joined in "
            "jax.distributed.initialize() before making their manager",
        )
        return None
    if _shared is None:
        _shared = shared = _Shared(Recovery(found))

        def part() -> None:
            # A script that has been told of the stop may leave in its own way, with any code.
            if shared.is_stopping:
                found.end(Exit("stopped", time=time.time()))
            shared.recovery.close()

        found.at_exit.append(part)
    return _shared
