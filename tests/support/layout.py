"""A layout core with the other services played by hand."""

import msgspec

from podyard_layout.core import LayoutCore
from podyard_layout.emulation import emulate
from podyard_layout.ledger import State
from podyard_proto import layout, membership, scheduler
from podyard_proto.job import JobSpec, Resources
from podyard_proto.layout_verbs import GetMap
from podyard_proto.parsing import parse
from podyard_shared.fleet import Fleet, Need
from podyard_shared.settings.cluster import ClusterSettings
from podyard_shared.shell.core import Command, Configured, Reconnected


def fleet_of(hosts, **rules):
    fleet = Fleet()
    for info in emulate(hosts) if isinstance(hosts, str) else hosts:
        fleet.update(layout.HostMapped(info, True, "", **rules))
    return fleet


def spec(resumable=True, reservation="shared", **resources):
    return JobSpec(
        command=("train",),
        resumable=resumable,
        reservation=reservation,
        resources=Resources(**resources),
    )


def names(shares):
    return [share.host for share in shares]


class Layout:
    def __init__(self, hosts=(), **settings):
        self.now, self.log, self.allocations = 1000.0, [], {}
        self.settings = parse(ClusterSettings, {"layout": settings})
        self.core = LayoutCore()
        self.turn(Configured(self.settings), Reconnected())
        self.join(*(emulate(hosts) if isinstance(hosts, str) else hosts))

    @property
    def fleet(self):
        return self.core.ledger.fleet

    @property
    def hosts(self):
        return self.core.ledger.state.hosts

    def turn(self, *messages, after=1.0):
        self.now += after
        events = self.core.decide(messages, self.now).events
        self.log += events
        return events

    def join(self, *hosts):
        return self.turn(*(membership.HostJoined(info, "boot", 1) for info in hosts))

    def allocated(self, job_id, shares, job=None):
        number = self.allocations[job_id] = self.allocations.get(job_id, 0) + 1
        return scheduler.Allocated(job_id, number, "ann", job or spec(), tuple(shares), 1, "starts")

    def place(self, job_id, shares, job=None):
        (answer,) = self.turn(self.allocated(job_id, shares, job))
        return answer

    def start(self, job_id, workers=1, on=None, **asked):
        """Place a job where the policy puts it, or `on` these hosts."""
        job = spec(**asked)
        avoid = set(self.hosts) - set(on or self.hosts)
        return self.place(job_id, self.fleet.find(Need.of(job), workers, avoid=avoid), job)

    def revoke(self, job_id):
        number = self.allocations[job_id] = self.allocations.get(job_id, 0) + 1
        return self.turn(scheduler.Revoked(job_id, number, "ended", "done"))

    def free(self, job_id):
        hosts = list(self.core.ledger.state.jobs[job_id].releasing)
        number = self.allocations[job_id]
        return self.turn(*(membership.Freed(job_id, host, number) for host in hosts))

    def make(self, proposal):
        for move in proposal.moves:
            job = self.core.ledger.state.jobs[move.job_id].placed.spec
            assert isinstance(self.place(move.job_id, move.shares, job), layout.Placed)
        for move in proposal.moves:
            self.free(move.job_id)

    def map(self, cursor=0, user="ann"):
        turn = self.core.decide([Command(user, GetMap(cursor), "reply")], self.now)
        return turn.sends[0][1]

    def restart(self):
        """Replay the log, as it would come off the wire, and check that nothing differs."""
        old, self.core = self.core, LayoutCore()
        for event in msgspec.json.decode(msgspec.json.encode(self.log), type=list[layout.Event]):
            self.core.apply(event)
        assert self.core.ledger.state == old.ledger.state
        stored = msgspec.json.decode(msgspec.json.encode(old.ledger.state), type=State)
        assert stored == old.ledger.state
        for host in self.hosts:
            assert self.fleet.load(host) == old.ledger.fleet.load(host)
        assert self.turn(Configured(self.settings), Reconnected(), after=0) == []
