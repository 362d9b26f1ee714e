"""What membership has lately heard, and the turn in which it decides. None of this is stored."""

from dataclasses import dataclass, field

from podyard_membership.state import Job, State
from podyard_proto import membership as events
from podyard_proto.hosts import JobReport, WorkerReport
from podyard_shared.settings import ClusterSettings
from podyard_shared.shell.core import Turn


@dataclass(slots=True)
class Heard:
    """A host's last heartbeat."""

    time: float
    version: int
    reports: dict[str, JobReport]
    leaving: str = ""
    fault: str = ""


@dataclass(slots=True)
class View:
    heard: dict[str, Heard] = field(default_factory=dict)
    #: Since when membership has heard the bus without a break. Only silence after it counts.
    listening_since: float = 0
    lost_since: dict[str, float] = field(default_factory=dict)
    probed_at: dict[str, float] = field(default_factory=dict)
    #: For each job: the furthest step heard of, which a lost host cannot say again.
    reached: dict[str, int] = field(default_factory=dict)
    #: For each job: since when each of its hosts has looked slow.
    slow_since: dict[str, dict[str, float]] = field(default_factory=dict)


@dataclass(slots=True)
class Moment:
    state: State
    view: View
    settings: ClusterSettings
    now: float
    turn: Turn

    def emit(self, event: events.Event) -> None:
        self.state.apply(event)
        self.turn.events.append(event)
        if isinstance(event, events.Forgotten):
            self.view.reached.pop(event.job_id, None)

    def warn(self, job: Job, topic: str, text: str) -> None:
        if job.warnings.get(topic, "") != text:
            self.emit(events.Warned(job.job_id, topic, text))

    def report(self, job: Job, host: str) -> JobReport | None:
        heard = self.view.heard.get(host)
        return heard.reports.get(job.job_id) if heard else None

    def worker(self, job: Job, host: str) -> WorkerReport | None:
        """The host's word on its worker of the live generation."""
        report = self.report(job, host)
        if report and report.worker and report.worker.generation == job.number:
            return report.worker
        return None

    def is_out(self, host: str) -> bool:
        """Whether there is no point in waiting for the host."""
        heard = self.view.heard.get(host)
        return self.state.hosts[host].state == "lost" or bool(heard and heard.fault)

    def is_unheard(self, host: str) -> bool:
        """Whether it may be alive, and has not spoken since membership started."""
        return host not in self.view.heard and not self.is_out(host)

    def elapsed(self, since: float) -> float:
        """Time that passed while membership could hear."""
        return self.now - max(since, self.view.listening_since)
