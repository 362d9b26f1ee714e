"""Calling a program's hooks on rank 0, while the other workers wait and help to fetch the state."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence

import jax
import msgspec
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.forms.base import Metrics, Plan
from podyard_executor.worker.state import equinox_static
from podyard_executor.worker.state.arrays import (
    HostArray,
    PyTree,
    StateArray,
    describe,
    from_arrays,
    nest,
    raw_bytes,
)
from podyard_proto.output import Row
from podyard_proto.parsing import InvalidInput, suggest
from podyard_shared import current_job
from podyard_shared.programs import Every, Run

#: The rows that wait for a hook are in every snapshot, so beyond this the oldest are dropped.
_MOST_HISTORY_BYTES = 2**22
_KEPT_REQUESTS = 10_000


class PendingRows:
    """The rows that some hook has yet to be given.

    Every worker keeps them, for its snapshots. They are in MessagePack, whose floats have one
    width, so that twins' snapshots have one size although their clocks differ.
    """

    def __init__(self, encoded: Iterable[bytes] = ()) -> None:
        self._rows = collections.deque(encoded)
        self._bytes = sum(map(len, self._rows))
        self.has_dropped = False

    @property
    def encoded(self) -> tuple[bytes, ...]:
        return tuple(self._rows)

    def add(self, row: Row) -> None:
        self._rows.append(msgspec.msgpack.encode(row))
        self._bytes += len(self._rows[-1])
        while self._bytes > _MOST_HISTORY_BYTES and len(self._rows) > 1:
            self._drop_oldest()
            self.has_dropped = True

    def amend(self, metrics: Metrics) -> None:
        """Add metrics to the newest row, if that is still here."""
        if self._rows:
            self._bytes -= len(self._rows[-1])
            row = _decode(self._rows.pop())
            self.add(msgspec.structs.replace(row, metrics=row.metrics | metrics))

    def after(self, step: int) -> list[Row]:
        newest_first = map(_decode, reversed(self._rows))
        return list(itertools.takewhile(lambda row: row.step > step, newest_first))[::-1]

    def forget_through(self, step: int) -> None:
        while self._rows and _decode(self._rows[0]).step <= step:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        self._bytes -= len(self._rows.popleft())


_decode = msgspec.msgpack.Decoder(Row).decode


class _Request(msgspec.Struct):
    """What rank 0 tells the workers that wait for its hooks."""

    #: The trees to help with. `None` says that the hooks have returned.
    fetch: list[str] | None = None
    stop: bool = False


class Hooks:
    """A program's hooks. Where any is due, all workers come here with no step in flight.

    Hooks run before their step's snapshot is taken. So a failure may repeat a call, but never
    skips one.
    """

    def __init__(
        self,
        plan: Plan,
        gang: Gang,
        job_id: str,
        arrays: Callable[[], Sequence[StateArray]],
        alive: Callable[[], None],
    ) -> None:
        """`arrays` gives the live state. `alive` says that the time to come is no step's."""
        self._alive = alive
        self._plan, self._gang, self._job_id, self._arrays = plan, gang, job_id, arrays
        self.history = PendingRows()
        #: Requests are numbered through the generation.
        self._requests = 0

    def are_due(self, step: int) -> bool:
        return any(step % hook.n == 0 for hook in self._plan.hooks)

    def warnings(self) -> dict[str, str]:
        if not self.history.has_dropped:
            return {}
        return {"hooks": "a hook's `history` outgrew 4 MiB and lost rows; call it more often"}

    def after_step(self, row: Row, *, is_last: bool, last_metrics: Callable[[], Metrics]) -> bool:
        """Returns once rank 0 has called the hooks that are due, with whether one stopped the job.

        A stop makes this the last step after all. So `last_metrics` then gives what only the last
        step has, and the hooks that were not due are called too.
        """
        hooks, step = self._plan.hooks, row.step
        if not hooks:
            return False
        self.history.add(row)
        due = [hook for hook in hooks if is_last or step % hook.n == 0]
        if is_stopped := self._call(due, step, row.metrics, is_last) and not is_last:
            self.history.amend(more := last_metrics())
            self._call([hook for hook in hooks if step % hook.n], step, row.metrics | more, True)
        self.history.forget_through(min(step - step % hook.n for hook in hooks))
        return is_stopped

    def _call(self, hooks: Sequence[Every], step: int, metrics: Metrics, is_last: bool) -> bool:
        if not hooks:
            return False
        self._alive()
        if self._gang.rank:
            return self._follow()
        stops: list[Every] = []
        for hook in hooks:
            self._call_one(hook, step, metrics, is_last or bool(stops), stops)
            self._alive()
        self._send(_Request(stop=bool(stops)))
        return bool(stops)

    def _call_one(
        self, hook: Every, step: int, metrics: Metrics, is_last: bool, stops: list[Every]
    ) -> None:
        is_running = True

        def check_running() -> None:
            if not is_running:
                raise RuntimeError(f"the `run` of step {step} was used after its hook returned")

        def state(only: str | Iterable[str] | None = None) -> dict[str, PyTree]:
            check_running()
            return self._state(only)

        def stop() -> None:
            check_running()
            stops.append(hook)

        rows = self.history.after((step - 1) // hook.n * hook.n)
        run = Run(
            job_id=self._job_id,
            step=step,
            is_last=is_last,
            metrics=dict(metrics),
            history=[msgspec.structs.asdict(row) for row in rows],
            output_dir=current_job.Job().output_dir,
            state=state,
            stop=stop,
        )
        try:
            hook.fn(run)
        except InvalidInput as error:  # The worker would report it with no traceback.
            raise ValueError(str(error)).with_traceback(error.__traceback__) from None
        finally:
            is_running = False

    def _follow(self) -> bool:
        while True:
            text = self._gang.wait_for_key(f"hooks/{self._requests}")
            self._requests += 1
            request = msgspec.json.decode(text, type=_Request)
            if request.fetch is None:
                return request.stop
            self._fetch(request.fetch)

    def _send(self, request: _Request) -> None:
        self._gang.set_key(f"hooks/{self._requests}", msgspec.json.encode(request).decode())
        # A worker is never further behind than the requests of one step.
        if self._gang.size > 1 and self._requests >= _KEPT_REQUESTS:
            self._gang.delete_key(f"hooks/{self._requests - _KEPT_REQUESTS}")
        self._requests += 1

    def _state(self, only: str | Iterable[str] | None) -> dict[str, PyTree]:
        plan = self._plan
        known = list(dict.fromkeys([*plan.trees, *(str(x.path[0]) for x in plan.manifest.leaves)]))
        names = known if only is None else [only] if isinstance(only, str) else list(only)
        for name in names:
            if name not in known:
                raise ValueError(f"the state has no {name!r}; {suggest(name, known)}")
        if plan.sharded:
            self._send(_Request(fetch=names))
        fetched = self._fetch(names)
        trees = nest((x, fetched[x.name]) for x in plan.manifest.leaves if x.name in fetched) or {}
        for name in plan.trees.keys() & names:
            arrays = [fetched[leaf.name] for leaf in describe({name: plan.trees[name]})]
            trees[name] = equinox_static.reveal(from_arrays(plan.trees[name], arrays))
        return {name: trees[name] for name in names}

    def _fetch(self, names: Sequence[str]) -> dict[str, HostArray]:
        """Copies of these trees' arrays by name, on rank 0. A sharded state needs all workers.

        They come one at a time, so that a device needs room for only one more.
        """
        fetched = {}
        for leaf, array in zip(self._plan.manifest.leaves, self._arrays(), strict=True):
            if leaf.path[0] in names:
                whole = self._whole_on_rank_0(array) if self._plan.sharded else array
                if self._gang.rank == 0:
                    is_local = not isinstance(whole, jax.Array) or whole.is_fully_addressable
                    fetched[leaf.name] = np.array(whole if is_local else whole.addressable_data(0))
        return fetched

    def _whole_on_rank_0(self, array: StateArray) -> StateArray:
        sharding = array.sharding
        holders = {self._gang.ranks[device.process_index] for device in sharding.device_set}
        if not sharding.is_fully_replicated and holders != {0}:
            return _replicating(sharding.mesh)(array)
        if 0 in holders:
            return array
        # It belongs to a stage of a pipeline, which has all of it on each of its devices.
        is_source = self._gang.rank == min(holders)
        own = array.addressable_data(0) if is_source else np.zeros(array.shape, array.dtype)
        sent = np.frombuffer(raw_bytes(own), np.uint8)
        received = np.asarray(multihost_utils.broadcast_one_to_all(sent, is_source), np.uint8)
        return received.view(array.dtype).reshape(array.shape)


@functools.cache
def _replicating(mesh: jax.sharding.Mesh) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda array: array, out_shardings=NamedSharding(mesh, PartitionSpec()))
