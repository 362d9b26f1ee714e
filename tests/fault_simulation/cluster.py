"""One seed's cluster: its users, its faults, and the calm in which everything must finish."""

import msgspec

from fault_simulation.hosts import Executor
from fault_simulation.judge import Judge, require
from fault_simulation.services import FOLLOWS, Log, Replica, comparable
from fault_simulation.world import Party, World
from podyard_layout.emulation import emulate
from podyard_proto import job_verbs, limits, subjects
from podyard_proto.host_verbs import Drain, Undrain
from podyard_proto.hosts import Desired
from podyard_proto.inventory import HostInfo
from podyard_proto.parsing import parse
from podyard_proto.replies import Refused
from podyard_shared.settings.cluster import ClusterSettings
from podyard_shared.shell.core import Absent, Command, Report

STORM_S = 25.0
CALM_S = 600.0
FAILURE_TIMEOUT_S = 4.0
#: A report that a host is absent may wait for as long as a service can be held up.
_LONGEST_FAULT_S = 8.0
#: No request brings a larger spec, but stored numbers can be longer than those that were sent.
_TOO_LARGE = {"command": ["finished", "1"], "params": {"numbers": [1e15] * 20_000}}


class Cluster:
    services = subjects.SERVICES
    more_settings = {}

    def __init__(self, seed, *, jobs=None, at_once=False, flat_hosts=None, calm=False, trace=None):
        """What is not given follows from the seed. With `calm`, faults are left to the caller."""
        world = self.world = World(seed, trace)
        world.stormy = not calm
        #: Whether specs are as large as is allowed, and hosts say far more than is.
        self.oversize = seed % 25 == 7
        pick = world.random.choice
        self.settings = parse(
            ClusterSettings,
            {
                "failure_timeout": FAILURE_TIMEOUT_S,
                "progress_timeout": 10,
                "startup_timeout": 30,
                "quarantine_for": 10,
                "strategy": pick(["fifo", "priority", "sjf", "round_robin", "least_served"]),
                "reservation_policy": pick(["first_come", "priority", "fair"]),
                "backfill": pick([True, False]),
                "min_run_time": 5,
                "service_quantum": 20,
                "layout": {"move_cost": 1},
                "retention": {"lost_hosts": pick([2, 1000])},
                **self.more_settings,
            },
        )
        self._has_grid = world.random.random() < 0.3 and not flat_hosts
        flat = [HostInfo(f"host-{n}", 2) for n in range(flat_hosts or world.random.randint(3, 5))]
        infos = emulate(pick(["v5e-16", "v5e-32"])) if self._has_grid else flat
        self.hosts = {info.name: Executor(self, info) for info in infos}
        self.judge = Judge(world, self.hosts)
        self.logs = {service: Log(service) for service in self.services}
        self.replicas = {
            service: [Replica(self, service, n) for n in range(pick([1, 2, 2]))]
            for service in self.services
        }
        self.events = self.faults = 0
        self._user = Party(world, "user")
        self._unanswered, self._accepted = set(), {}
        for _ in range(world.random.randint(3, 7) if jobs is None else jobs):
            delay_s = 2 if at_once else world.random.uniform(0, STORM_S / 2)
            world.after(delay_s, self.submit, self._job())
        if self.oversize:
            too_large = Command("eve", job_verbs.Submit(_TOO_LARGE), "too large")
            world.after(STORM_S / 2, self._tell, self._user, "scheduler", too_large)
        if calm:
            return
        for _ in range(world.random.randint(4, 14)):
            world.after(world.random.uniform(1, STORM_S), self._fault)
        for _ in range(world.random.randint(0, 5)):
            world.after(world.random.uniform(1, STORM_S), self._meddle)

    def run(self):
        world, judge = self.world, self.judge
        world.run(STORM_S)
        world.stormy = False
        while trouble := self._unfinished():
            require(world.now < STORM_S + CALM_S, "everything finishes", trouble)
            if round(world.now) % 5 == 0:
                self._undo_meddling()
            world.run(world.now + world.random.uniform(0.5, 1))
        for job_id, outcome in judge.outcomes.items():
            doomed = (judge.specs[job_id].command or [""])[0] == "error"
            excused = "times in a row" in outcome.reason or "waits for" in outcome.reason
            require(outcome.state != "failed" or doomed or excused, "no fault fails a job", outcome)
        for service, log in self.logs.items():
            led = comparable(log.writer.core)
            for snapshot in (None, log.snapshot):
                same = comparable(log.replay(snapshot)[0]) == led
                require(same, "the state is the replay of the log", service)
        return self

    def _unfinished(self):
        judge = self.judge
        if self._unanswered:
            return f"no answer to {sorted(self._unanswered)}"
        if live := [job_id for job_id in judge.specs if job_id not in judge.outcomes]:
            return f"{live} have not ended"
        if holders := judge.holders():
            return f"{holders} still hold devices"
        if busy := [name for name, host in self.hosts.items() if host.jobs or host.disk]:
            return f"{busy} still have jobs"
        if not all(log.writer.core and log.writer.is_idle for log in self.logs.values()):
            return "a service is not at rest"
        return list(self.logs["membership"].writer.core.state.jobs)

    # What passes between the parties.

    def stored(self, replica, events):
        for event in events:
            self.events += 1
            self.world.say(replica.name, event)
            self._require_fit(event, limits.RECORD_BYTES)
            self.judge.stored(event)
        for service, followed in FOLLOWS.items():
            for follower in self.replicas[service] if replica.service in followed else ():
                if follower.core and follower.is_connected:
                    follower.later(self.world.latency(), follower.offer, None)

    def route(self, replica, turn):
        for subject, message in turn.sends:
            is_pieced = isinstance(message, Desired)
            self._require_fit(
                message, limits.PIECED_MESSAGE_BYTES if is_pieced else limits.MESSAGE_BYTES
            )
            if subject == "too large":
                require(isinstance(message, Refused), "an oversize job is refused", message)
            elif isinstance(message, Desired):
                host = self.hosts[subject.split(".")[-2]]
                self.world.send(replica, host, host.obey, message)
            elif subject in self._unanswered or subject in self._accepted:
                self.world.send(replica, self._user, self._answered, subject, message)
        for subject in sorted(turn.probes):
            if not self.hosts[subject.split(".")[-2]].is_up:
                self.world.send(replica, replica, replica.offer, Absent(subject))

    def _require_fit(self, message, most):
        size = len(msgspec.json.encode(message)) if self.oversize else 0
        require(size <= most, "every message fits", f"{type(message).__name__} of {size} bytes")

    def hear(self, host, beat):
        self._tell(host, "membership", Report(host.name, beat))

    def _tell(self, source, service, item):
        for replica in self.replicas[service]:
            if replica.core:
                self.world.send(source, replica, replica.offer, item)

    # Users.

    def _job(self):
        random = self.world.random
        job = {
            "queue": random.choice(["default", "default", "other"]),
            "priority": random.choice(["low", "normal", "normal", "high"]),
            "reservation": random.choice(["shared", "shared", "preemptible", "exclusive"]),
            "estimate": random.choice([None, 5, 30]),
            "resources": {"devices_per_worker": random.choice([None, None, 1])},
        }
        if random.random() < 0.5:
            exit = random.choice(["finished"] * 5 + ["error"])
            job["command"] = [exit, str(random.randint(1, 6))]
            job |= {"resumable": random.random() < 0.5, "retries": random.randint(0, 1)}
        else:
            job |= {"program": "a:b", "steps": random.randint(4, 16)}
            job["checkpoint"] = {"every_steps": random.choice([3, 100])}
        if self.oversize:
            job["params"] = {"text": "x" * (limits.REQUEST_BYTES - limits.KIB)}
        if self._has_grid:
            job["resources"] = {}
        if "program" in job and random.random() < 0.5:
            job["elastic"] = {
                "min_workers": random.choice([1, 2]),
                "max_workers": 4,
                "initial_workers": 2,
                "policy": random.choice(["manual", "resource"]),
                "cooldown": 2,
                "redistribute_state": random.random() < 0.8,
            }
        else:
            job["resources"]["workers"] = random.choice([1, 1, 2, 4 if self._has_grid else 3])
        return job

    def submit(self, job):
        request_id = f"r{len(self._unanswered) + len(self._accepted)}"
        self._unanswered.add(request_id)
        self._submit(job_verbs.Submit(job, request_id))

    def _submit(self, request):
        if request.request_id in self._unanswered:
            self._tell(self._user, "scheduler", Command("ada", request, request.request_id))
            self.world.after(1, self._submit, request)

    def _answered(self, request_id, reply):
        require(isinstance(reply, job_verbs.Accepted), "a good job is accepted", reply)
        self.judge.acknowledged(request_id, reply.job_id)
        self._unanswered.discard(request_id)
        self._accepted[request_id] = reply.job_id

    def _meddle(self):
        pick = self.world.random.choice
        job_id = pick([*self._accepted.values(), "j-0"])
        verbs = job_verbs.Cancel, job_verbs.Pause, job_verbs.Pause, job_verbs.Resume
        scale = job_verbs.Scale(job_id, pick([1, 2, 4]))
        self._ask(pick([*(verb(job_id) for verb in verbs), scale, Drain(pick(list(self.hosts)))]))

    def _undo_meddling(self):
        for job_id in self._accepted.values():
            self._ask(job_verbs.Resume(job_id))
        for host in self.hosts:
            self._ask(Undrain(host))

    def _ask(self, request):
        service = "membership" if isinstance(request, Drain | Undrain) else "scheduler"
        self._tell(self._user, service, Command("admin", request))

    # Faults.

    def _fault(self):
        world, random = self.world, self.world.random
        seconds = random.choice([0.3, 1, 3, _LONGEST_FAULT_S]) * random.uniform(0.5, 1)
        hosts = list(self.hosts.values())
        host = random.choice([host for host in hosts if host.jobs] or hosts)
        replica = random.choice(self.replicas[random.choice(self.services)])
        kind, party = random.choice(
            [
                *((kind, one) for kind in ("kill", "freeze", "cut") for one in (host, replica)),
                ("kill", replica),
                ("clock", replica),
                ("bus", self._user),
                ("restart in an outage", host),
                ("kill a worker", host),
            ]
        )
        self.faults += 1
        world.say("fault", f"{kind}: {party.name}, for {seconds:.1f} s")
        if party is host and kind != "kill a worker":
            host.suspect_until = max(host.suspect_until, world.now + seconds + 3 * _LONGEST_FAULT_S)
        if kind == "kill":
            self.crash(party, seconds)
        elif kind == "freeze":
            party.frozen_until = max(party.frozen_until, world.now + seconds)
        elif kind == "cut":
            party.cut_until = max(party.cut_until, world.now + seconds)
        elif kind in ("bus", "restart in an outage"):
            world.bus_down_until = max(world.bus_down_until, world.now + seconds)
            if party is host:
                world.after(0.8 * seconds, self.crash, host, 0.1)
        elif kind == "clock":
            replica.skew_s += random.choice([-60, -3, -0.4, 0.4, 3, 60])
            replica.take_over()  # To a standby, the lease may now seem to have run out.
        else:
            for job_id, worker in host.live_workers()[:1]:
                host.end(host.jobs[job_id], worker, "killed")

    def crash(self, party, seconds=0.5):
        if party.is_up:
            self.world.say(party.name, "dies")
            party.kill()
            self.world.after(seconds, party.start)
