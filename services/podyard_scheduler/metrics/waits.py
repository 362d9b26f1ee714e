"""Histograms of how long jobs wait, and of how wrong their start estimates were."""

from collections.abc import Iterator, Sequence

from prometheus_client import Histogram, Metric

from podyard_proto.job_verbs import JobStatus
from podyard_scheduler.core import Scheduler
from podyard_scheduler.forecast.estimator import EstimateWait
from podyard_scheduler.metrics.cluster import collect
from podyard_scheduler.state.model import State
from podyard_shared.shell.core import Input, Turn

_WAITS = (1, 10, 60, 300, 1800, 3600, 4 * 3600, 12 * 3600, 86400, 7 * 86400)


class MeteredScheduler(Scheduler):
    """The core, with histograms that compare each job's start with what its user was told.

    The histograms are not stored, so a new leader counts from 0.
    """

    def __init__(
        self, state: State | None = None, *, estimate_wait: EstimateWait | None = None
    ) -> None:
        super().__init__(state, estimate_wait=estimate_wait)
        #: For jobs yet to start: the wait that was forecast at their submission.
        self._forecasts: dict[str, float | None] = {}
        self._waits = Histogram(
            "podyard_wait_seconds",
            "From a job's submission to its first start.",
            buckets=_WAITS,
            registry=None,
        )
        self._errors = Histogram(
            "podyard_estimate_error_seconds",
            "How far a start was from its forecast at submission, either way.",
            buckets=_WAITS,
            registry=None,
        )

    def decide(self, messages: Sequence[Input], now: float, *, plan: bool = True) -> Turn:
        turn = super().decide(messages, now, plan=plan)
        for _, status in turn.sends:
            if not isinstance(status, JobStatus):
                continue
            if status.state == "pending" and status.submitted_at == now:
                self._forecasts[status.job_id] = status.start_eta_s
            elif status.state != "pending" and status.job_id in self._forecasts:
                forecast = self._forecasts.pop(status.job_id)
                if status.started_at is not None:
                    self._waits.observe(waited := status.started_at - status.submitted_at)
                    if forecast is not None:
                        self._errors.observe(abs(waited - forecast))
        return turn

    def metrics(self, now: float) -> Iterator[Metric]:
        yield from collect(self.index, now)
        yield from (*self._waits.collect(), *self._errors.collect())
