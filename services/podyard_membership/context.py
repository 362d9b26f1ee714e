"""What a decision can see: the stored state, and what membership has lately observed."""

from dataclasses import dataclass, field

from podyard_membership.state import PlacedJob, State
from podyard_proto import membership as events
from podyard_proto.hosts import JobReport, WorkerReport
from podyard_shared.settings.cluster import ClusterSettings
from podyard_shared.shell.core import Turn


@dataclass(slots=True)
class LastHeartbeat:
    """What a host said in its newest heartbeat, and when that came."""

    time: float
    version: int
    reports: dict[str, JobReport]
    leaving: str = ""
    fault: str = ""
    measured: int | None = None


@dataclass(slots=True)
class Observations:
    """What membership knows only from listening. It is not stored: a new leader learns it anew."""

    heartbeats: dict[str, LastHeartbeat] = field(default_factory=dict)
    #: Since when membership has heard the bus without a break. Only silence after it counts.
    listening_since: float = 0
    lost_since: dict[str, float] = field(default_factory=dict)
    probed_at: dict[str, float] = field(default_factory=dict)
    #: For each pod that lacks coordinates: when it was last measuring, and the pause that follows.
    measuring: dict[str, tuple[float, float]] = field(default_factory=dict)
    #: For each job: the furthest step heard of, which a lost host cannot say again.
    reached: dict[str, int] = field(default_factory=dict)
    #: For each job: since when each of its hosts has looked slow.
    slow_since: dict[str, dict[str, float]] = field(default_factory=dict)
    #: For each job: the hosts that were copying its outputs when it was last looked at.
    keeping: dict[str, set[str]] = field(default_factory=dict)


@dataclass(slots=True)
class TurnContext:
    """All that one turn's decisions read, and the `Turn` that collects their effects."""

    state: State
    observed: Observations
    settings: ClusterSettings
    now: float
    turn: Turn

    def emit(self, event: events.Event) -> None:
        """Record an event, and apply it at once so that the rest of the turn sees it."""
        self.state.apply(event)
        self.turn.events.append(event)
        if isinstance(event, events.Forgotten):
            self.observed.reached.pop(event.job_id, None)
            self.observed.keeping.pop(event.job_id, None)

    def warn(self, job: PlacedJob, topic: str, text: str) -> None:
        """Set the job's warning on a topic; empty text clears it."""
        if job.warnings.get(topic, "") != text:
            self.emit(events.Warned(job.job_id, topic, text))

    def report(self, job: PlacedJob, host: str) -> JobReport | None:
        """What the host last said of the job."""
        heartbeat = self.observed.heartbeats.get(host)
        return heartbeat.reports.get(job.job_id) if heartbeat else None

    def worker(self, job: PlacedJob, host: str) -> WorkerReport | None:
        """What the host last said of its worker, if that is of the job's newest generation."""
        report = self.report(job, host)
        if report and report.worker and report.worker.generation == job.number:
            return report.worker
        return None

    def is_lost_or_faulty(self, host: str) -> bool:
        """Whether there is no point in waiting for the host."""
        heartbeat = self.observed.heartbeats.get(host)
        return self.state.hosts[host].state == "lost" or bool(heartbeat and heartbeat.fault)

    def is_not_yet_heard(self, host: str) -> bool:
        """Whether the host may be alive, but has not spoken since membership started."""
        return host not in self.observed.heartbeats and not self.is_lost_or_faulty(host)

    def elapsed(self, since: float) -> float:
        """The time since `since`, counting only that in which membership could hear the bus."""
        return self.now - max(since, self.observed.listening_since)
