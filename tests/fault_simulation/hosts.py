"""Executors and their workers, as membership sees them and as they really are."""

from dataclasses import dataclass, field

from fault_simulation.world import Party
from podyard_proto.hosts import (
    OUTCOMES,
    Assignment,
    Checkpoint,
    Exit,
    Generation,
    Heartbeat,
    JobReport,
    WorkerReport,
)
from podyard_proto.inventory import Share

STEP_S = 0.5
#: What a host says in an oversize seed. Either alone is more than one message can carry.
_LONG_TEXT = "x" * 2**20
_MANY_METRICS = {f"{n:010000}": 1.0 for n in range(110)}


@dataclass
class Worker:
    generation: Generation
    share: Share
    step: int = 0
    steps_taken: int = 0
    moved_at: float = 0
    stopping: bool = False
    exit: Exit | None = None


@dataclass
class Hosted:
    assignment: Assignment
    is_loaded: bool = False
    allocation: int = 0
    worker: Worker | None = None
    snapshots: tuple = ()
    saving: set = field(default_factory=set)


@dataclass
class Kept:
    """What an executor has on its disk of a job."""

    worker: WorkerReport | None = None
    written: tuple = ()


class Executor(Party):
    def __init__(self, cluster, info):
        super().__init__(cluster.world, info.name)
        self.cluster, self.info = cluster, info
        self.disk = {}
        #: Until when membership has cause to think it lost.
        self.suspect_until = -1.0
        self.start()

    def start(self):
        self.is_up, self.jobs, self._version, self._beat_due = True, {}, 0, False
        self.later(self.world.random.random(), self._pulse)

    def kill(self):
        self.is_up, self.jobs = False, {}
        self.life += 1

    def worker(self, job_id, number):
        worker = job.worker if (job := self.jobs.get(job_id)) else None
        return worker if worker and worker.generation.number == number else None

    def live_workers(self):
        return [(i, j.worker) for i, j in self.jobs.items() if j.worker and not j.worker.exit]

    def obey(self, desired):
        if desired.boot != str(self.life) or desired.version < self._version:
            return
        self._version = desired.version
        wanted = {assignment.job_id: assignment for assignment in desired.assignments}
        self.jobs = {job_id: job for job_id, job in self.jobs.items() if job_id in wanted}
        self.disk = {job_id: kept for job_id, kept in self.disk.items() if job_id in wanted}
        for job_id, assignment in wanted.items():
            job = self.jobs.setdefault(job_id, Hosted(assignment))
            job.assignment = assignment
            number = assignment.generation.number if assignment.generation else 0
            if job.worker and job.worker.generation.number != number:
                self.end(job, job.worker, "stopped")
        for job in self.jobs.values():
            self._follow(job)
        self._changed()

    def end(self, job, worker, kind):
        if worker.exit is None and self.jobs.get(job.assignment.job_id) is job:
            worker.exit = Exit(kind, _LONG_TEXT if self.cluster.oversize else "", self.world.now)
            self.world.say(self.name, f"{job.assignment.job_id} {kind} at step {worker.step}")
            if kind in OUTCOMES:
                self.disk.setdefault(job.assignment.job_id, Kept()).worker = self._tell(worker)
                self.cluster.judge.worker_ended(job.assignment, worker)
            self._changed()

    def _follow(self, job):
        assignment = job.assignment
        generation = assignment.generation
        if assignment.share and not job.is_loaded:
            self.later(self.world.random.random() / 2, self._loaded, job)
        if generation and generation.number > (job.worker.generation.number if job.worker else 0):
            self._launch(job, generation)
        if generation and assignment.ending and not job.worker.stopping:
            job.worker.stopping = True
            if assignment.spec.command or not job.worker.steps_taken:
                self.later(self.world.random.random(), self.end, job, job.worker, "stopped")
        if assignment.ending == "kill" and assignment.spec.program:
            self.end(job, job.worker, "stopped")
        if assignment.save and assignment.save.step in job.snapshots:
            self._save(job, assignment.save.step, assignment.save.generation)

    def _loaded(self, job):
        job.is_loaded = True
        self._changed()

    def _launch(self, job, generation):
        assignment, source = job.assignment, generation.source
        (share,) = (member.share for member in generation.members if member.peer.host == self.name)
        worker = Worker(generation, share, source.step if source else 0, moved_at=self.world.now)
        if not assignment.ending:
            self.cluster.judge.worker_starts(self, assignment.job_id, worker)
        job.worker = worker
        if assignment.ending:
            self.end(job, worker, "stopped")
        elif assignment.spec.command:
            kind, seconds = assignment.spec.command
            self.later(float(seconds), self.end, job, worker, kind)
        elif source and not (source.checkpoint or self._can_fetch(assignment.job_id, source)):
            self.end(job, worker, "unreadable")
        else:
            self.later(STEP_S, self._step, job, worker)

    def _can_fetch(self, job_id, source):
        held = (self.cluster.hosts[peer.host].jobs.get(job_id) for peer in source.peers)
        return any(job and source.step in job.snapshots for job in held)

    def _step(self, job, worker):
        """Rank 0 steps for the whole gang, which needs no bus for it."""
        job_id, spec, world = job.assignment.job_id, job.assignment.spec, self.world
        if worker.exit or self.jobs.get(job_id) is not job:
            return
        self.later(STEP_S, self._step, job, worker)
        hosts = [self.cluster.hosts[member.peer.host] for member in worker.generation.members]
        gang = [(host, host.worker(job_id, worker.generation.number)) for host in hosts]
        if not all(peer and not peer.exit for _, peer in gang):
            if worker.steps_taken and world.random.random() < 0.5:
                self.end(job, worker, "collective")
        elif hosts[0] is self and all(world.now >= host.frozen_until for host in hosts):
            stopping, takes_step = any(peer.stopping for _, peer in gang), worker.step < spec.steps
            for host, peer in gang:
                peer.step, peer.steps_taken = peer.step + takes_step, peer.steps_taken + takes_step
                peer.moved_at, hosted = world.now, host.jobs[job_id]
                older = [step for step in hosted.snapshots if step != peer.step]
                hosted.snapshots = (*older[-1:], peer.step)
                if peer.step == spec.steps or stopping:
                    host.end(hosted, peer, "finished" if peer.step == spec.steps else "stopped")
            if worker.step == spec.steps or worker.step % spec.checkpoint.every_steps == 0:
                self._save(job, worker.step, worker.generation.number)

    def _save(self, job, step, generation):
        if (step, generation) not in job.saving:
            job.saving.add((step, generation))
            checkpoint = Checkpoint(step, generation, f"{step}-g{generation}-{self.name}")
            self.later(self.world.random.random(), self._saved, job, checkpoint)

    def _saved(self, job, checkpoint):
        if self.jobs.get(job.assignment.job_id) is job:
            kept = self.disk.setdefault(job.assignment.job_id, Kept())
            kept.written = (*kept.written[-7:], checkpoint)
            self._changed()

    def _pulse(self):
        self.later(self.cluster.settings.heartbeat_interval, self._pulse)
        for job_id, job in self.jobs.items():
            if mirror := job.assignment.mirror:
                original = self.cluster.hosts[mirror.host].jobs.get(job_id)
                job.snapshots = (original and original.snapshots[-1:]) or job.snapshots
        self._beat()

    def _changed(self):
        if not self._beat_due:
            self._beat_due = True
            self.later(0.001, self._beat)

    def _beat(self):
        self._beat_due = False
        reports = tuple(map(self._report, self.jobs | self.disk))
        beat = Heartbeat(str(self.life), self.info, 1, self._version, jobs=reports)
        self.cluster.hear(self, beat)

    def _report(self, job_id):
        job, kept = self.jobs.get(job_id), self.disk.get(job_id) or Kept()
        if job is None:
            return JobReport(job_id, worker=kept.worker, written=kept.written)
        assignment, worker = job.assignment, job.worker
        if not (worker and not worker.exit and worker.share != assignment.share):
            job.allocation = assignment.allocation
        return JobReport(
            job_id,
            job.allocation,
            port=1 if job.is_loaded else None,
            worker=self._tell(worker) if worker else kept.worker,
            warnings={"data": _LONG_TEXT} if self.cluster.oversize else {},
            snapshots=job.snapshots,
            written=kept.written,
            pruned=assignment.kept[-1].path if assignment.kept else "",
        )

    def _tell(self, worker):
        return WorkerReport(
            worker.generation.number,
            pid=1,
            phase="computing" if worker.steps_taken else "starting",
            step=worker.step,
            steps_taken=worker.steps_taken,
            metrics=_MANY_METRICS if self.cluster.oversize and worker.exit else {},
            step_s=STEP_S,
            phase_s=self.world.now - worker.moved_at,
            exit=worker.exit,
        )
