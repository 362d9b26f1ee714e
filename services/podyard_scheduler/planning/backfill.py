"""EASY backfill: the room that is kept for a blocked job, and who may use it meanwhile."""

import math
from functools import cached_property

from podyard_scheduler.state.capacity import Room
from podyard_scheduler.state.index import Board
from podyard_scheduler.state.job import Shares
from podyard_scheduler.state.live_job import Ask, Entry
from podyard_shared.fleet import Need
from podyard_shared.topology.accelerators import TPUS


def room_soon(board: Board) -> Room:
    """The room that there will be once all that jobs have given up is free."""
    room = board.room.copy()
    for entry in board.releasing.values():
        room.fleet.give(entry.footprint)
        room.fleet.take(entry.job.shares)
    return room


def vacate(room: Room, entry: Entry) -> None:
    room.fleet.give(entry.job.shares)
    room.count(entry.charged, -entry.job.devices)


def has_room(room: Room, entry: Entry, need: Need, ask: Ask) -> bool:
    return room.fleet.fits(need, ask.workers) and ask.devices <= room.headroom(entry.charged)


class Hold:
    """Keeps later jobs from delaying the first one that could not start."""

    def __init__(self, board: Board, entry: Entry, need: Need, ask: Ask, now: float) -> None:
        self.entry, self.need, self.ask = entry, need, ask
        self._board, self._now = board, now
        room = board.room
        #: A job that waits for its own queue's quota holds up no other queue.
        self.queue = entry.queue if ask.devices > room.under_limit(entry.charged) else None
        counted = ask.devices > room.headroom(entry.charged)
        self.kinds = board.kinds if counted else ask.kinds
        self.backfill = entry.queue.backfill
        #: Under `least_served` no room need stand idle: the job can take it back when it is due.
        self.lends = entry.queue.strategy == "least_served" and not entry.job.promoted

    @property
    def binds_all(self) -> bool:
        return not (self.lends or self.queue) and self.kinds == self._board.kinds

    def binds(self, entry: Entry) -> bool:
        """A preemptible job is bound only by its like: it yields as soon as that would help."""
        if not entry.charged and self.entry.charged:
            return False
        if self.lends and entry.queue is self.entry.queue and entry.job.can_be_sliced:
            return False
        return self.queue is None or self.queue is entry.queue

    @cached_property
    def shadow(self) -> tuple[float, Room | None]:
        """When the job can start, and the room that there will be then.

        The time is infinite if that takes the end of a job whose run time is unknown.
        """
        board, now, head = self._board, self._now, self.entry
        room = room_soon(board)
        vacate(room, head)
        ends = []
        for entry in board.holders.values():
            if entry is head or not entry.job.runs:
                continue
            if head.charged and not entry.charged:
                vacate(room, entry)
            else:
                ends.append((now + entry.time_left(now), entry.job.number, entry))
        ends.sort(reverse=True)
        time = now
        while not has_room(room, head, self.need, self.ask):
            if not ends:
                return math.inf, None
            time, _, entry = ends.pop()
            vacate(room, entry)
        while ends and ends[-1][0] <= time < math.inf:
            vacate(room, ends.pop()[2])
        return time, room

    @property
    def window(self) -> float:
        """The longest that a job may run in the room that is kept."""
        time = self.shadow[0]
        return time - self._now if time < math.inf else 0

    def could_spare(self, need: Need, devices: float) -> bool:
        """By counts alone, which is quick."""
        room = self.shadow[1]
        if room is None or need.percent < 100 or self.need.percent < 100:
            return True
        return room.fleet.free() >= self.ask.devices + devices

    def spares(self, entry: Entry, shares: Shares, devices: float) -> bool:
        """Whether the job could still start on time if these shares were never given back."""
        room = self.shadow[1]
        if room is None:
            return True
        room = room.copy()
        room.fleet.take(shares)
        room.count(entry.charged, devices)
        return has_room(room, self.entry, self.need, self.ask)

    def concede(self, entry: Entry, shares: Shares, devices: float) -> None:
        if room := self.shadow[1]:
            room.fleet.take(shares)
            room.count(entry.charged, devices)

    def hosts(self) -> set[str]:
        """Where the job would go."""
        room = self.shadow[1]
        shares = room.fleet.find(self.need, self.ask.workers) if room else None
        return {share.host for share in shares or ()}


class HoldByMoves(Hold):
    """Keeps the earlier start that a job gets if others move as soon as enough chips are free.

    Without it, backfill would fill every gap until a box came free by itself. It goes by counts,
    so it is only for 2D pods: their shapes nest, and moves can open any box that the count allows.
    """

    _spare = 0.0

    @classmethod
    def beside(cls, hold: Hold) -> "HoldByMoves | None":
        if len(hold.ask.kinds) != 1 or hold.ask.workers == 1:
            return None
        tpu = TPUS.get(min(hold.ask.kinds))
        if tpu is None or tpu.cubes:
            return None
        other = cls(hold._board, hold.entry, hold.need, hold.ask, hold._now)
        other.backfill, other.lends = hold.backfill, hold.lends
        return other

    @cached_property
    def shadow(self) -> tuple[float, Room | None]:
        board, time, (kind,) = self._board, self._now, self.ask.kinds
        free: float = room_soon(board).fleet.free(kind)
        running = [e for e in board.holders.values() if e.job.runs and e.job.kind == kind]
        if free >= self.ask.devices or not all(e.job.spec.can_resume for e in running):
            self._spare = math.inf
            return time, None
        ends = sorted(((time + e.time_left(time), e.job.devices) for e in running), reverse=True)
        while ends and (free < self.ask.devices or ends[-1][0] <= time):
            time, devices = ends.pop()
            free += devices
        self._spare = free - self.ask.devices if time < math.inf else math.inf
        return time, None

    def could_spare(self, need: Need, devices: float) -> bool:
        return self.shadow[0] == math.inf or devices <= self._spare

    def spares(self, entry: Entry, shares: Shares, devices: float) -> bool:
        return self.could_spare(self.need, devices)

    def concede(self, entry: Entry, shares: Shares, devices: float) -> None:
        self._spare -= devices
