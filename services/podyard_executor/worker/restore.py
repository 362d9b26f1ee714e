"""Finding the state that a generation starts from: a snapshot here, else a peer's, else storage."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator

from podyard_executor.common import peers, slots
from podyard_executor.common.protocol import Context
from podyard_executor.common.slots import Damaged, Slot
from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.faults import Fault
from podyard_executor.worker.forms.base import Plan
from podyard_executor.worker.snapshots import sharded_format
from podyard_executor.worker.snapshots.replicated import Snapshotter
from podyard_executor.worker.state import checkpoints
from podyard_executor.worker.state.arrays import ProgramState, unpack
from podyard_proto.hosts import Peer, Source
from podyard_proto.job import JobSpec
from podyard_proto.parsing import InvalidInput


class Restorer:
    def __init__(self, context: Context, gang: Gang, plan: Plan, snapshotter: Snapshotter) -> None:
        self._context, self._gang, self._plan = context, gang, plan
        self._snapshotter = snapshotter
        self._slots = [Slot(fd) for fd in context.slots]
        self._troubles: list[str] = []

    def restore(self, source: Source | None, start: Callable[[ProgramState], None]) -> None:
        """Hands the state to `start`. Unless it is sharded, this host then has its snapshot too."""
        for slot in self._slots:
            if source is None or slot.step > source.step:
                slot.clear()  # Of a future that did not happen.

        def use(state: ProgramState) -> None:
            if state.manifest != self._plan.manifest:
                raise InvalidInput("the program's state has changed its shape since the job began")
            start(state)

        elastic = self._context.spec.elastic
        if self._plan.sharded:
            self._own_shards(source, use)
        elif source and (source.peers or (elastic and not elastic.redistribute_state)):
            use(self._from_anywhere(source))
        else:
            use(self._handed_down(source))

    def _own_shards(self, source: Source | None, use: Callable[[ProgramState], None]) -> None:
        """Nothing is read until `use` slices it, so that is where damage shows."""
        if source and source.cut:
            try:
                likely = self._gang.rank * len(source.cut.holders) // self._gang.size
                reader = sharded_format.PartReader(self._context, source.step, source.cut, likely)
                use(reader.state)
            except Damaged as error:
                self._troubles.append(str(error))
            else:
                hosts = ", ".join(sorted(reader.asked)[:8])
                origin = f"snapshots on {hosts}" if hosts else "this host's snapshot"
                print(f"podyard: restored step {source.step} from {origin}", file=sys.stderr)
                return
        with self._blaming(source):
            use(self._stored(source))

    def _from_anywhere(self, source: Source) -> ProgramState:
        # Start at different peers, so that many new workers do not all ask the same one.
        turn = self._gang.rank % max(len(source.peers), 1)
        for peer in (None, *source.peers[turn:], *source.peers[:turn]):
            if state := self._from_snapshot(source.step, peer):
                return state
        return self._from_storage(source)

    def _handed_down(self, source: Source | None) -> ProgramState:
        """Nobody has the state: rank 0 makes or reads it, and each worker passes it to two more."""
        gang = self._gang
        if gang.rank == 0:
            state = self._from_storage(source)
        else:
            parent = (gang.rank - 1) // 2
            step = int(gang.hear(f"restored/{parent}"))
            state = self._from_snapshot(step, gang.peers[parent]) or self._from_storage(source)
        gang.tell(f"restored/{gang.rank}", str(state.step))
        return state

    def _from_snapshot(self, step: int, peer: Peer | None) -> ProgramState | None:
        try:
            if peer and peer.host != self._context.host:
                peers.fetch_snapshot(self._context, peer, self._snapshotter.vacant(), step, step)
            if (index := slots.holding(self._slots, step)) is None:
                return None
            state = unpack(step, self._slots[index].body())
        except Damaged as error:
            print(f"podyard: {error}", file=sys.stderr)
            self._troubles.append(str(error))
            return None
        if step:
            origin = f"{peer.host}'s snapshot" if peer else "this host's snapshot"
            print(f"podyard: restored step {step} from {origin}", file=sys.stderr)
        return state

    def _stored(self, source: Source | None) -> ProgramState:
        if source is None:
            return _first_state(self._context.spec, self._plan)
        if not source.checkpoint:
            raise Damaged(f"no snapshot of step {source.step} is left")
        state = checkpoints.read(source.checkpoint, lazily=self._plan.sharded)
        print(f"podyard: restored step {state.step} from the checkpoint", file=sys.stderr)
        return state

    @contextlib.contextmanager
    def _blaming(self, source: Source | None) -> Iterator[None]:
        try:
            yield
        except Damaged as error:
            detail = "; ".join([*self._troubles, str(error)])
            raise Fault("unreadable" if source else "fatal", detail) from error

    def _from_storage(self, source: Source | None) -> ProgramState:
        with self._blaming(source):
            state = self._stored(source)
        self._snapshotter.begin(state)
        self._snapshotter.finish()
        return state


def _first_state(spec: JobSpec, plan: Plan) -> ProgramState:
    if path := spec.checkpoint.resume_from:
        return _resumed(spec, plan, path, lazily=plan.sharded)
    params = None
    if path := spec.checkpoint.init_from:
        params = checkpoints.parameters(plan.param_leaves, path, lazily=plan.sharded)
    return ProgramState(0, plan.manifest, plan.initial(params))


def _resumed(spec: JobSpec, plan: Plan, path: str, *, lazily: bool) -> ProgramState:
    state = checkpoints.read(path, lazily=lazily)
    arrays = checkpoints.arrays_for(plan.manifest.leaves, state, path)
    for name, value in plan.manifest.recipe.items():
        if (stored := state.manifest.recipe.get(name)) != value:
            raise InvalidInput(
                f"the checkpoint {path} was trained with {name} = {stored}, not {value}; "
                "to take only its parameters, use init_from"
            )
    if spec.steps and state.step > spec.steps:
        raise InvalidInput(
            f"the checkpoint {path} is at step {state.step}, past steps = {spec.steps}; "
            "`steps` counts from the start of the first job"
        )
    return ProgramState(state.step, plan.manifest, arrays)


def check_origin(spec: JobSpec, plan: Plan) -> None:
    """Whether the checkpoint to start from suits the program, if it is in a folder here."""
    try:
        if (path := spec.checkpoint.resume_from) and os.path.isdir(path):
            _resumed(spec, plan, path, lazily=True)
        if (path := spec.checkpoint.init_from) and os.path.isdir(path):
            checkpoints.parameters(plan.param_leaves, path, lazily=True)
    except Damaged as error:
        raise InvalidInput(str(error)) from error
