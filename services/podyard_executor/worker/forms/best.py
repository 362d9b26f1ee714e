"""The worker's part of `keep_best`: scoring steps, and asking for a checkpoint of a new best."""

from collections.abc import Collection

from podyard_executor.worker.forms.base import Metrics
from podyard_proto.job import KeepBest
from podyard_proto.parsing import InvalidInput, suggest


class BestTracker:
    """Follows the metric of `keep_best`. All workers see the same metrics, and so decide alike.

    It knows only this generation's steps. So after a restart it may ask for a checkpoint that is
    not the job's best; membership, which has the scores of all that were written, decides that.
    """

    def __init__(self, rule: KeepBest | None, evaluated: Collection[str]) -> None:
        """`evaluated` names the metrics that come from evaluations."""
        self._rule = rule
        # A step's own metric improves far too often to write a checkpoint each time.
        self._asks = rule is not None and rule.metric in evaluated
        self._best: float | None = None
        #: The metric in the last finished step, if that had it.
        self.score: float | None = None
        #: Whether that step deserves a checkpoint for its score alone.
        self.wants_checkpoint = False

    def note(self, metrics: Metrics) -> None:
        if (rule := self._rule) is None:
            return
        self.score, self.wants_checkpoint = metrics.get(rule.metric), False
        if self.score is not None and (self._best is None or rule.prefers(self.score, self._best)):
            self._best, self.wants_checkpoint = self.score, self._asks


def check_metric(rule: KeepBest, known: Collection[str]) -> None:
    if rule.metric not in known:
        raise InvalidInput(
            f"checkpoint.keep_best: the program has no metric {rule.metric!r}; "
            + (suggest(rule.metric, known) if known else "it reports none")
        )
