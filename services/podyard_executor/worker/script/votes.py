"""How a script's gang agrees on the `save` at which it takes a snapshot or stops.

A program's votes travel with its steps' collectives, but a script's steps are not ours. So its
workers vote in *rounds*, through the gang's key-value store, and a `save` with no round costs
nothing. Any worker may call a round. A thread in each worker then holds its script back from any
new step, and says how far that has come. All act at the first step beyond the furthest.
"""

import contextlib
import threading
from typing import NamedTuple, TypeVar

import jax
import msgspec

from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.exit_reasons import WorkerFault
from podyard_executor.worker.reporting.orders import OrderListener
from podyard_proto.base import Value
from podyard_proto.hosts import Generation

T = TypeVar("T")
_PARTING_S = 10.0


class ScriptGang(Gang):
    """The gang that a script has joined by itself, with `jax.distributed.initialize`."""

    def __init__(self, generation: Generation, rank: int) -> None:
        self.rank, self.members = rank, generation.members
        self.peers = [member.peer for member in self.members]
        self.size = len(self.peers)
        self.devices, self.local = jax.devices(), jax.local_devices()
        self._gatherings: dict[str, int] = {}
        # A script may number its processes as it likes.
        processes = self.gather("processes", jax.process_index(), int)
        self.ranks = {process: rank for rank, process in enumerate(processes)}

    def gather(self, name: str, value: T, kind: type[T]) -> list[T]:
        """Every worker's value, by rank. One thread of each worker must use a name, in turn."""
        if self.size == 1:
            return [value]
        number = self._gatherings[name] = self._gatherings.get(name, 0) + 1
        # Two folders take turns: no worker can be more than one gathering ahead of another.
        folder = f"gathered/{name}/{number % 2}"
        self.set_key(f"{folder}/{self.rank}", f"{self.rank} {msgspec.json.encode(value).decode()}")
        self.barrier(f"gathered-{name}")
        found = (text.split(" ", 1) for text in self.values_under(folder))
        by_rank = sorted((int(rank), text) for rank, text in found)
        return [msgspec.json.decode(text, type=kind) for _, text in by_rank]


class Position(NamedTuple):
    """How far a script has come. Its step may go back only when it restores."""

    restores: int
    step: int


class SaveBallot(Value, frozen=True, omit_defaults=True):
    """One worker's word in a round."""

    position: Position
    stop: bool = False
    #: The stop may be for long, or take the hosts away, so its step must go to storage.
    store: bool = False
    #: Asks for a snapshot, unless Orbax has begun more writes than these, which are finished.
    snapshot_after: int | None = None
    #: The script has ended, so this round is the last.
    parting: bool = False


class SaveDecision(NamedTuple):
    """What the whole gang does at a step."""

    stop: bool = False
    store: bool = False
    snapshot: bool = False


class Votes:
    """One worker's part in the rounds. Only the script's own thread calls `reach` and `decide`."""

    def __init__(self, gang: ScriptGang, orders: OrderListener) -> None:
        self._gang, self._orders = gang, orders
        #: Held for the length of a round, which is what holds the script back.
        self._lock = threading.RLock()
        self._position = Position(0, -1)
        self._round, self._called = 0, -1
        self._snapshot_after: int | None = None
        self._is_parting = self._is_over = False
        #: The ballots of each round that has not been acted on, after its furthest position.
        self._rounds: list[tuple[Position, list[SaveBallot]]] = []
        self._thread = threading.Thread(target=self._attend, name="votes", daemon=True)
        if gang.size > 1:
            self._thread.start()
            orders.on_stop = self._call_round

    def restored(self) -> None:
        with self._lock:
            self._position = Position(self._position.restores + 1, -1)

    def ask_for_snapshot(self, finished_writes: int) -> None:
        with self._lock:
            if self._snapshot_after is None and not self._rounds:
                self._snapshot_after = finished_writes
                self._call_round()

    def reach(self, step: int) -> bool:
        """Move on to a step. Returns whether the gang stops there."""
        with self._lock:
            if self._orders.stop_requested and not self._any_stop(self._rounds):
                self._call_round()
            here = self._position._replace(step=step)
            self._position = max(self._position, here)
            return self._any_stop([found for found in self._rounds if found[0] < here])

    def decide(self, step: int, writes: int) -> SaveDecision:
        """What to do at a `save`, before which Orbax has begun this many `writes`."""
        with self._lock:
            self.reach(step)
            here = self._position._replace(step=step)
            due = [ballot for after, ballots in self._rounds if after < here for ballot in ballots]
            self._rounds = [found for found in self._rounds if found[0] >= here]
        return SaveDecision(
            any(ballot.stop for ballot in due),
            any(ballot.store for ballot in due),
            any(ballot.snapshot_after == writes for ballot in due),
        )

    def close(self) -> None:
        """End the thread, whose wait would not survive JAX's shutdown."""
        if self._thread.is_alive():
            with self._lock:
                self._is_parting = True
                self._call_round()
            self._thread.join(_PARTING_S)

    @staticmethod
    def _any_stop(rounds: list[tuple[Position, list[SaveBallot]]]) -> bool:
        return any(ballot.stop for _, ballots in rounds for ballot in ballots)

    def _call_round(self) -> None:
        with self._lock:
            if self._gang.size == 1:
                self._vote()
            elif self._called != self._round and not self._is_over:
                self._called = self._round
                with contextlib.suppress(WorkerFault):  # The generation is ending anyway.
                    self._gang.set_key(f"rounds/{self._round}")

    def _attend(self) -> None:
        with contextlib.suppress(WorkerFault):
            while not self._is_over:
                try:
                    self._gang.wait_for_key(f"rounds/{self._round}")
                except WorkerFault as fault:
                    if "DEADLINE_EXCEEDED" in str(fault):
                        continue
                    raise
                with self._lock:
                    self._vote()
                if self._gang.rank == 0 and self._round > 1:
                    self._gang.delete_key(f"rounds/{self._round - 2}")

    def _vote(self) -> None:
        orders, wish = self._orders, self._snapshot_after
        own = SaveBallot(
            self._position, orders.stop_requested, orders.must_store, wish, self._is_parting
        )
        ballots = self._gang.gather("ballots", own, SaveBallot)
        self._round, self._snapshot_after = self._round + 1, None
        self._is_over = any(ballot.parting for ballot in ballots)
        self._rounds.append((max(ballot.position for ballot in ballots), ballots))
