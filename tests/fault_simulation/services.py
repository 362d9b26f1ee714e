"""A model of the shell around each real core: its log, fence, snapshots and standbys."""

from dataclasses import dataclass

import msgspec

from fault_simulation.world import EPOCH, Party
from podyard_layout.core import LayoutCore
from podyard_membership.core import Membership
from podyard_proto import records
from podyard_provisioner.core import Provisioner
from podyard_scheduler.core import Scheduler
from podyard_shared.shell import lease
from podyard_shared.shell.core import Configured, Reconnected

FOLLOWS = {
    "scheduler": ("layout", "membership"),
    "layout": ("scheduler", "membership"),
    "membership": ("layout",),
    "provisioner": (),
}
TICK_S = 0.5
_DECODERS = {name: msgspec.json.Decoder(list[kind]) for name, kind in records.EVENTS.items()}


def build(service, state=None):
    if service == "provisioner":
        return Provisioner("c0ffee00", state)
    if service == "membership":
        return Membership(b"secret", "/checkpoints", state)
    return Scheduler(state) if service == "scheduler" else LayoutCore(state)


def state_of(core):
    return core.ledger.state if isinstance(core, LayoutCore) else core.state


def comparable(core):
    """An ended job's status is kept as JSON, in which 0 and 0.0 differ."""
    if not isinstance(core, Scheduler):
        return state_of(core)
    statuses = {job_id: core.status(job_id) for job_id in core.state.ended}
    return msgspec.structs.replace(core.state, ended=statuses, ended_bytes=0)


@dataclass
class Record:
    events: list
    cursors: dict


class Log:
    def __init__(self, service):
        self.service = service
        self.records = []
        #: The sequence, cursors and encoded state of the newest snapshot.
        self.snapshot = None
        self.writer = None
        self.renewed_at = -lease.EXPIRY_S

    def admits(self, expected):
        """The fence."""
        return expected == len(self.records)

    def append(self, events, cursors):
        stored = _DECODERS[self.service].decode(msgspec.json.encode(events))
        self.records.append(Record(stored, dict(cursors)))
        return stored

    def replay(self, snapshot):
        """A new core, and how far it has read the other logs."""
        core, sequence, cursors = build(self.service), 0, dict.fromkeys(FOLLOWS[self.service], 0)
        if snapshot:
            sequence, cursors, data = snapshot
            core = build(self.service, msgspec.json.decode(data, type=type(state_of(core))))
        for record in self.records[sequence:]:
            for event in record.events:
                core.apply(event)
            cursors = record.cursors
        return core, dict(cursors)


class Replica(Party):
    """One process of a service. It has a core for as long as it believes that it leads."""

    def __init__(self, cluster, service, number):
        super().__init__(cluster.world, f"{service}-{number}")
        self.cluster, self.service, self.log = cluster, service, cluster.logs[service]
        self.core = None
        self.skew_s = 0.0
        self.start()

    @property
    def is_idle(self):
        return not self._busy

    def start(self):
        self.is_up, self._was_connected = True, True
        self.later(self.world.random.random() * TICK_S, self._tick)

    def kill(self):
        self.is_up, self.core = False, None
        self.life += 1

    def take_over(self):
        if self.core or not self.is_connected or self.world.now < self.frozen_until:
            return
        self.world.say(self.name, "takes over")
        self.core, self._cursors = self.log.replay(self.log.snapshot)
        self._inbox, self._busy = [Configured(self.cluster.settings), Reconnected()], False
        self.log.append([], self._cursors)
        self._sequence = len(self.log.records)
        self.log.writer, self.log.renewed_at = self, self.world.now
        self.offer(None)

    def offer(self, item):
        if self.core:
            if item is not None:
                self._inbox.append(item)
            if not self._busy:
                self._busy = True
                self.later(0.001, self._decide, self.core)

    def _tick(self):
        self.later(TICK_S, self._tick)
        log, was_connected, self._was_connected = self.log, self._was_connected, self.is_connected
        if not self.is_connected:
            return
        if self.core:
            self.offer(None if was_connected else Reconnected())
        elif self.world.now - log.renewed_at > lease.EXPIRY_S or not log.writer.core:
            self.take_over()

    def _decide(self, core):
        if core is not self.core:
            return
        messages, self._inbox = self._inbox, []
        for other, cursor in self._cursors.items() if self.is_connected else ():
            new = self.cluster.logs[other].records[cursor:]
            if new and self.world.chance(0.2):  # It lags behind.
                new = new[: self.world.random.randrange(len(new))]
            self._cursors[other] += len(new)
            for record in new:
                for event in record.events:
                    messages += [event] * (2 if self.world.chance(0.05) else 1)
        turn = core.decide(messages, EPOCH + self.world.now + self.skew_s)
        if turn.events:
            self.later(self.world.latency(), self._store, core, turn)
        elif self.world.now - self.log.renewed_at >= lease.RENEW_S or self.log.writer is not self:
            # For a while, a leader that has been replaced may answer without knowing it.
            (self._send if self.world.chance(0.5) else self._store)(core, turn)
        else:
            self._send(core, turn)

    def _store(self, core, turn):
        world, log = self.world, self.log
        if not self.is_connected:
            self.later(0.25, self._store, core, turn)
        elif not log.admits(self._sequence):
            world.say(self.name, "is fenced")
            self.core = None
        elif not turn.events:
            log.renewed_at = world.now
            self._send(core, turn)
        elif world.chance(0.005):
            self.cluster.crash(self)
        else:
            self.cluster.stored(self, log.append(turn.events, self._cursors))
            self._sequence, log.renewed_at = len(log.records), world.now
            if world.chance(0.05):
                state = msgspec.json.encode(state_of(core))
                log.snapshot = self._sequence, dict(self._cursors), state
            if world.chance(0.005):
                self.cluster.crash(self)
            else:
                self._send(core, turn)

    def _send(self, core, turn):
        self.cluster.route(self, turn)
        self._busy = False
        behind = (len(self.cluster.logs[other].records) > n for other, n in self._cursors.items())
        if self._inbox or (self.is_connected and any(behind)):
            self.offer(None)
