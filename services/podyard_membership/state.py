"""What membership stores: the result of applying every event in its log.

The names of these classes' fields are the format of the service's snapshots. Never rename one.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from podyard_membership.checkpoint_retention import retained
from podyard_proto import membership as events
from podyard_proto import states
from podyard_proto.hosts import Checkpoint, Generation, Peer
from podyard_proto.inventory import HostInfo, Share
from podyard_proto.layout import Placed, Withdrawn
from podyard_proto.membership import Cause, GenerationEnded
from podyard_proto.states import HostState

#: Deaths that are nobody's stated error, and so use no retry.
DEATHS: frozenset[Cause] = frozenset({"killed", "crashed", "hung", "device", "collective"})
#: A command may report no steps, so lasting this long counts as progress.
_COMMAND_PROGRESS_S = 60.0


@dataclass(slots=True)
class Host:
    """One host, as its executor last described it, and whether it may take work."""

    info: HostInfo
    #: Differs for each run of its executor.
    boot: str
    peer_port: int
    state: HostState = "ready"
    reason: str = ""
    #: The drain or quarantine that it is under.
    held: events.HostHeld | None = None
    #: The version of its desired state.
    version: int = 0
    #: The jobs that have an assignment on it.
    jobs: set[str] = field(default_factory=set)
    #: The jobs that it alone has failed since one last completed on it, or ran until stopped.
    failed: list[str] = field(default_factory=list)
    #: The number of the last order to measure coordinates that this run of its executor was given.
    measurement: int = 0
    #: Why it is cordoned, if it is.
    cordon: str = ""

    @property
    def takes_work(self) -> bool:
        return self.state == "ready" and not self.cordon

    @property
    def peer(self) -> Peer:
        return Peer(self.info.name, self.info.address, self.peer_port)


@dataclass(slots=True)
class PlacedJob:
    """One placed job: its hosts, its live generation, its failures and its checkpoints."""

    #: Layout's newest grant. While the job is `withdrawn` it only describes the job.
    placed: Placed
    folder: str
    token: str
    #: The number of the newest allocation.
    allocation: int = 0
    withdrawn: Withdrawn | None = None
    #: The allocation whose withdrawal was last completed.
    settled: int = 0
    placed_at: float = 0
    #: What the job is granted, by host, in rank order.
    shares: dict[str, Share] = field(default_factory=dict)
    #: Hosts on which it gives up chips, and the allocation that each has yet to confirm.
    releasing: dict[str, int] = field(default_factory=dict)
    #: Hosts with no share that stay for their snapshots, and the peer that each mirrors, if any.
    keepers: dict[str, Peer | None] = field(default_factory=dict)
    #: All hosts that have an assignment of it.
    hosts: set[str] = field(default_factory=set)
    max_workers: int | None = None
    #: The only sizes that its program can run at, if not any will do.
    sizes: tuple[int, ...] = ()
    #: Whether its command has been seen to save through Podyard's manager.
    resumes: bool = False
    #: The versions of its packages, once a host has chosen them.
    pins: tuple[str, ...] | None = None

    #: The number of the newest generation; `generation` is `None` once that has ended.
    number: int = 0
    generation: Generation | None = None
    #: The live generation's shares, by host, in rank order.
    members: dict[str, Share] = field(default_factory=dict)
    threads: int = 0
    first_started_at: float = 0
    started_at: float = 0
    stopping: events.GenerationStopping | None = None
    #: Members of the live generation whose executor has died since it started.
    gone: set[str] = field(default_factory=set)
    #: The hosts that were lost while they had the job, and its generation at the time.
    doubted: dict[str, int] = field(default_factory=dict)
    #: How many workers the newest generation has or had.
    size: int = 0
    workers: dict[str, events.WorkerChanged] = field(default_factory=dict)
    #: How the last generation ended.
    last: GenerationEnded | None = None
    outcome: events.Finished | None = None

    #: Generations that ended in an error of the job's own, each of which uses a retry.
    errors: int = 0
    #: Deaths in a row with no step beyond `best_step`.
    stalls: int = 0
    best_step: int = 0
    #: Generations that took steps and then ended with no last snapshot, and the time that all ran.
    failures: int = 0
    ran_s: float = 0
    #: For each host, how many of the job's stalls and hangs were that host's alone.
    blamed: dict[str, int] = field(default_factory=dict)
    #: Hosts on which alone it has died, while it may yet be the job that kills itself.
    suspects: set[str] = field(default_factory=set)
    #: Hosts that the scheduler has been asked to replace.
    avoided: set[str] = field(default_factory=set)
    warnings: dict[str, str] = field(default_factory=dict)

    checkpoints: list[Checkpoint] = field(default_factory=list)
    #: The generation and step of the last one committed, which no later one may fall behind.
    committed: tuple[int, int] = (0, -1)
    #: The host that removes old checkpoints: the writer of the newest.
    pruner: str | None = None
    #: The checkpoint that a host has been told to write.
    order: events.SaveOrdered | None = None
    #: The sources that could not be restored since the job last took a step.
    unreadable: list[events.SourceDiscarded] = field(default_factory=list)

    #: Measured steps a second, by number of workers.
    speeds: dict[int, float] = field(default_factory=dict)
    request: events.ResizeRequested | None = None

    #: What each host has kept of its outputs, by the name of that host's list.
    outputs: dict[str, events.OutputsKept] = field(default_factory=dict)

    @property
    def job_id(self) -> str:
        return self.placed.job_id

    @property
    def is_program(self) -> bool:
        return self.placed.spec.program is not None

    @property
    def has_snapshots(self) -> bool:
        """Whether it keeps its state in slots, and so stops at a step and goes on from there."""
        return self.is_program or self.resumes

    @property
    def can_resume(self) -> bool:
        return self.resumes or self.placed.spec.can_resume

    @property
    def resolver(self) -> str | None:
        """The host that is to choose the versions of its packages, if they are yet to be chosen."""
        is_open = self.pins is None and self.placed.spec.has_packages
        return next(iter(self.shares), None) if is_open else None

    @property
    def is_over(self) -> bool:
        """Whether the job will never run again."""
        final = self.withdrawn is not None and self.withdrawn.cause in ("cancelled", "ended")
        return final or self.outcome is not None


@dataclass(slots=True)
class State:
    """All hosts and placed jobs. Only `apply` changes what is stored."""

    hosts: dict[str, Host] = field(default_factory=dict)
    jobs: dict[str, PlacedJob] = field(default_factory=dict)
    #: Counts events, so that a later leader's word to a host always outranks an earlier one's.
    version: int = 0
    #: The hosts whose desired state has changed since the core last looked.
    changed: set[str] = field(default_factory=set, compare=False)

    def apply(self, event: events.Event) -> None:
        self.version += 1
        match event:
            case events.HostJoined():
                self._join(event)
            case events.HostChanged():
                host = self.hosts[event.host]
                host.state = states.move(states.HOST, host.state, event.state)
                host.reason = event.reason
                if event.state == "lost":
                    self._mark_gone(host)
                    for job_id in host.jobs:
                        self.jobs[job_id].doubted[event.host] = self.jobs[job_id].number
            case events.HostForgotten():
                del self.hosts[event.host]
                self.changed.discard(event.host)
            case events.HostHeld():
                host = self.hosts[event.host]
                host.held = event if event.hold else None
                host.failed.clear()
            case events.HostCordoned():
                self.hosts[event.host].cordon = event.reason
            case events.MeasurementOrdered():
                for name in event.hosts:
                    self.hosts[name].measurement += 1
                self._mark_changed(event.hosts)
            case events.Adopted():
                self._adopt(event)
            case events.Settled():
                if job := self.jobs.get(event.job_id):
                    job.settled = event.allocation
            case events.Forgotten():
                del self.jobs[event.job_id]
            case _:
                self._apply_to_job(self.jobs[event.job_id], event)

    def _apply_to_job(self, job: PlacedJob, event: events.Event) -> None:
        match event:
            case events.Described():
                job.max_workers, job.sizes = event.max_workers, event.sizes
            case events.FoundResumable():
                job.resumes = True
            case events.PackagesPinned():
                job.pins = event.pins
                self._mark_changed(job.hosts)
            case events.GenerationStarted():
                job.generation, job.number = event.generation, event.generation.number
                job.members = {m.peer.host: m.share for m in event.generation.members}
                job.size = len(job.members)
                job.started_at, job.threads = event.time, event.generation.threads
                job.first_started_at = job.first_started_at or event.time
                self._mark_changed(job.members)
            case events.GenerationStopping():
                job.stopping = event
                self._mark_changed(job.members)
            case events.GenerationEnded():
                self._end_generation(job, event)
            case events.WorkerChanged():
                if before := job.workers.get(event.host):
                    states.move(states.WORKER, before.state, event.state)
                job.workers[event.host] = event
            case events.Freed():
                del job.releasing[event.host]
                if (worker := job.workers.get(event.host)) and worker.state == "removing":
                    del job.workers[event.host]
            case events.KeeperChanged():
                if event.keeps:
                    job.keepers[event.host] = event.mirror
                else:
                    del job.keepers[event.host]
                self._assign(job, event.host, present=event.keeps)
            case events.SaveOrdered():
                job.order = event if event.save else None
                self._mark_changed({event.host, *job.hosts})
            case events.CheckpointCommitted():
                self._commit(job, event)
            case events.SourceDiscarded():
                job.checkpoints = [kept for kept in job.checkpoints if kept.path != event.path]
                job.unreadable.append(event)
                job.stalls = 0  # The next generation tries something else.
            case events.OutputsKept():
                job.outputs[event.kept.name] = event
            case events.Measured():
                job.speeds[event.workers] = event.steps_per_s
            case events.ResizeRequested():
                job.request = event
            case events.HostAvoided():
                job.avoided.add(event.host)
            case events.Warned():
                job.warnings[event.topic] = event.text
            case events.Finished():
                job.outcome = event
                if event.state == "completed":
                    for name in job.shares:
                        self.hosts[name].failed.clear()

    def _join(self, event: events.HostJoined) -> None:
        name = event.info.name
        host = self.hosts.setdefault(name, Host(event.info, event.boot, event.peer_port))
        if host.boot != event.boot:
            self._mark_gone(host)
            host.measurement = 0
        host.info, host.boot, host.peer_port = event.info, event.boot, event.peer_port
        host.state, host.reason = states.move(states.HOST, host.state, "ready"), ""
        self._mark_changed([name])

    def _mark_gone(self, host: Host) -> None:
        """Note that the host's workers died with its executor."""
        for job in map(self.jobs.__getitem__, host.jobs):
            if host.info.name in job.members:
                job.gone.add(host.info.name)

    def _adopt(self, event: events.Adopted) -> None:
        placement = event.placement
        job = self.jobs.get(placement.job_id)
        before = job.shares if job else {}
        if isinstance(placement, Placed):
            job = self.jobs.setdefault(
                placement.job_id, PlacedJob(placement, event.folder, event.token)
            )
            job.placed, job.withdrawn = placement, None
            after = {share.host: share for share in placement.shares}
        else:
            assert job is not None
            job.withdrawn, after = placement, {}
        job.allocation, job.placed_at, job.shares = placement.allocation, event.time, after
        for name, share in before.items():
            if after.get(name) != share:
                job.releasing[name] = job.allocation
            if name not in after:
                job.keepers[name] = None
        for name in after:
            # Layout placed it before hearing that the host was lost and forgotten.
            if name not in self.hosts:
                self.hosts[name] = Host(HostInfo(name, 1), "", 0, "lost", "it was lost long ago")
            job.keepers.pop(name, None)
            self._assign(job, name, present=True)
        self._mark_changed(job.hosts)

    def _end_generation(self, job: PlacedJob, event: GenerationEnded) -> None:
        self._mark_changed(job.members)
        is_silent = not job.has_snapshots and event.cause != "hung"
        lasted = is_silent and event.time - job.started_at >= _COMMAND_PROGRESS_S
        self._judge_suspects(job, event, lasted=lasted)
        if event.cause == "stopped" and (event.stepped or lasted):
            for name in job.members.keys() & self.hosts.keys():
                self.hosts[name].failed.clear()
        job.last, job.generation, job.stopping = event, None, None
        job.members, job.gone = {}, set()
        if event.step > job.best_step or lasted:
            job.best_step, job.stalls = max(job.best_step, event.step), 0
        elif event.cause in DEATHS or event.cause == "unreadable":
            job.stalls += 1
        job.errors += event.cause == "error"
        if event.stepped:
            job.unreadable.clear()
            job.failures += event.cause in DEATHS or event.cause in ("lost", "error")
            job.ran_s += max(event.time - job.started_at, 0)
        if event.cause in DEATHS and len(event.hosts) == 1:
            name = event.hosts[0]
            # One kill while the job makes progress says little about a host.
            if job.stalls or event.cause == "hung":
                job.blamed[name] = job.blamed.get(name, 0) + 1
            if event.cause == "device":
                self._note_failure(name, job)
            else:
                job.suspects.add(name)

    def _judge_suspects(self, job: PlacedJob, event: GenerationEnded, *, lasted: bool) -> None:
        """Count a job's deaths against a host once the job has run well on another."""
        ran_well = event.cause == "finished" or (
            event.cause == "stopped" and (event.stepped or lasted or job.stalls <= 1)
        )
        if ran_well:
            # A job that has died on several hosts says nothing of any.
            if len(job.suspects) == 1 and job.members.keys() - job.suspects:
                self._note_failure(min(job.suspects), job)
            job.suspects.clear()

    def _note_failure(self, name: str, job: PlacedJob) -> None:
        if (host := self.hosts.get(name)) and job.job_id not in host.failed:
            host.failed.append(job.job_id)

    def _commit(self, job: PlacedJob, event: events.CheckpointCommitted) -> None:
        checkpoint = event.checkpoint
        job.checkpoints = retained([*job.checkpoints, checkpoint], job.placed.spec)
        job.committed = checkpoint.generation, checkpoint.step
        # A log that was restored from a backup may not have reached the checkpoint's generation.
        job.number = max(job.number, checkpoint.generation)
        self._mark_changed(filter(None, (job.pruner, event.host)))
        job.pruner = event.host if job.is_program else None  # A script's manager prunes.

    def _assign(self, job: PlacedJob, name: str, *, present: bool) -> None:
        if present:
            job.hosts.add(name)
            self.hosts[name].jobs.add(job.job_id)
        else:
            job.hosts.discard(name)
            self.hosts[name].jobs.discard(job.job_id)
        self._mark_changed([name])

    def _mark_changed(self, names: Iterable[str]) -> None:
        """Note that these hosts' desired state has changed, and must be sent again."""
        for name in names:
            if host := self.hosts.get(name):  # A job's last pruner may be forgotten.
                host.version = self.version
                self.changed.add(name)
