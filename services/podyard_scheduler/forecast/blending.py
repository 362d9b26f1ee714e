"""From a prediction and the waits that jobs are really having, to one estimate.

Where run times are guessed, the errors of a long queue add up instead of cancelling, and a
prediction can be wrong a hundredfold. Observed waits are never that wrong, but they lag. A median
errs least in absolute terms, so the estimate starts from the median of the three figures at hand.
"""

from typing import NamedTuple


class Evidence(NamedTuple):
    """What is known of one job's wait, in seconds from now."""

    #: What the rollout says, and how far its scenarios disagree; see `Prediction.spread`.
    predicted: float
    spread: float
    #: How many jobs start before it, and how much longer the oldest of those has waited.
    jobs_ahead: int
    present: float
    #: The mean of the queue's recent waits; 0 if no job has waited yet.
    typical: float


class Blend(NamedTuple):
    """The rule that weighs the evidence. `benchmarks/estimates.py` chooses its constants."""

    #: A predicted wait counts for at most this many times the present and typical waits together.
    limit: float = 1
    #: The median's weight. The predicted and the present wait share the rest equally.
    median_weight: float = 0.5
    #: Observed waits count in full once the spread times the job's place in line is this much. So
    #: the prediction stands if run times are known, and nearly so at the front of the line.
    full_doubt: float = 2

    def seconds(self, evidence: Evidence) -> float:
        predicted, spread, jobs_ahead, present, typical = evidence
        if not typical:
            return predicted
        limited = min(predicted, self.limit * (present + typical))
        _, median, _ = sorted((limited, present, typical))
        blended = self.median_weight * median + (1 - self.median_weight) * (limited + present) / 2
        doubt = min(1.0, spread * (jobs_ahead + 1) / self.full_doubt)
        return predicted + (blended - predicted) * doubt
