"""A scheduler core with stand-ins for the other services, whose timing a test controls."""

import msgspec

from podyard_proto import job_verbs, layout, membership, scheduler
from podyard_proto.hosts import Generation, Member, Peer
from podyard_proto.inventory import HostInfo
from podyard_proto.parsing import parse
from podyard_scheduler.core import Scheduler
from podyard_scheduler.forecast.estimator import Estimator
from podyard_shared.settings.cluster import ClusterSettings
from podyard_shared.shell.core import Command, Configured


class Yard:
    """A scheduler core on a pool of plain hosts, with a clock that the test moves.

    Layout agrees to every plan at once. Processes stop at once too, unless `slow` is set.
    """

    def __init__(self, hosts=4, chips=1, **settings):
        self.estimator = Estimator()
        self.core = Scheduler(estimate_wait=self.estimator.wait)
        self.now = 1000.0
        self.log = []
        self.published = []
        self.slow = False
        self.infos = {}
        self._placed = {}
        self._generations = {}
        self._delayed = []
        self.configure(**settings)
        self.add(*(HostInfo(f"h{n}", chips, cpu_cores=8, memory_gb=32) for n in range(hosts)))

    def configure(self, **settings):
        self.tell(Configured(parse(ClusterSettings, settings)))

    def add(self, *infos):
        self.infos |= {info.name: info for info in infos}
        self.tell(*(layout.HostMapped(info, True, "joined") for info in infos))

    def lose(self, *hosts):
        self.tell(*(layout.HostMapped(self.infos[host], False, "lost") for host in hosts))

    def restore(self, *hosts):
        self.add(*(self.infos[host] for host in hosts))

    def tell(self, *messages):
        """Take turns until nothing more happens, and return the replies."""
        replies = []
        for _ in range(100):
            turn = self.core.decide(messages, self.now)
            self.log += turn.events
            replies += [body for subject, body in turn.sends if subject == "reply"]
            self.published += [body for subject, body in turn.sends if subject != "reply"]
            messages = [answer for event in turn.events for answer in self._answer(event)]
            if not messages and self.core.wake_at > self.now:
                return replies
        raise AssertionError("the scheduler does not come to rest")

    def ask(self, request, user="ann"):
        (reply,) = self.tell(Command(user, request, "reply"))
        return reply

    def try_submit(self, workers=None, user="ann", resources=(), request_id=None, **fields):
        resources = dict(resources) | ({"workers": workers} if workers else {})
        job = {"command": ["true"], "resources": resources} | fields
        return self.ask(job_verbs.Submit(job, request_id), user)

    def submit(self, *args, **kwargs):
        reply = self.try_submit(*args, **kwargs)
        assert isinstance(reply, job_verbs.Accepted), reply
        return reply.job_id

    def status(self, job_id):
        return self.ask(job_verbs.Status(job_id), "admin")

    def states(self, *job_ids):
        return [self.status(job_id).state for job_id in job_ids]

    def hosts(self, job_id):
        return [share.host for share in self._placed.get(job_id, ())]

    def finish(self, job_id, state="completed", **fields):
        self.tell(membership.Finished(job_id, state, "", **fields))

    def wait(self, seconds):
        end = self.now + seconds
        while self.now < end:
            self.now = min(end, self.core.wake_at)
            self.tell()

    def catch_up(self):
        """Let the processes that were told to stop do so."""
        delayed, self._delayed = self._delayed, []
        self.tell(*delayed)

    def events(self, kind, job_id=None):
        return [e for e in self.log if isinstance(e, kind) and job_id in (None, e.job_id)]

    def replayed(self):
        """A new core, from the log as it would be stored."""
        core = Scheduler()
        for event in msgspec.json.decode(msgspec.json.encode(self.log), type=list[scheduler.Event]):
            core.apply(event)
        return core

    def _answer(self, event):
        if isinstance(event, scheduler.Blocked):
            return [layout.MovesProposed(event.job_id, (), (), "no move would help", self.now)]
        if not isinstance(event, scheduler.Allocated | scheduler.Revoked):
            return []
        job, number = event.job_id, event.allocation
        before = self._placed.get(job, ())
        shares = self._placed[job] = getattr(event, "shares", ())
        later = [layout.Released(job, s.host, number) for s in before if s not in shares]
        if isinstance(event, scheduler.Revoked):
            answer = layout.Withdrawn(job, number, event.cause, event.reason)
            later.append(membership.Settled(job, number))
        else:
            answer = layout.Placed(
                job, number, event.user, event.spec, shares, event.min_workers, event.reason
            )
            if len(shares) >= event.min_workers:
                count = self._generations[job] = self._generations.get(job, 0) + 1
                members = tuple(Member(share, Peer(share.host, "", 0)) for share in shares)
                started = Generation(count, members, 0)
                later.append(membership.GenerationStarted(job, started, self.now, ""))
        if self.slow:
            self._delayed += later
            return [answer]
        return [answer, *later]
