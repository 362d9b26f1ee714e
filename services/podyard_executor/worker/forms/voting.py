"""How a gang agrees, with no bus, on the steps at which it stops, snapshots and checkpoints.

Each worker's `Ballot` travels with a step's collectives, and is read while the next step runs.
Every worker counts the same votes at the same point of its loop, so all act on the same step.

For a step of a few milliseconds, a vote and the wait for its result are a large part of the work.
So a gang with such steps votes only once in a *stride* of several, and runs as far ahead.
"""

import math
import time
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from podyard_executor.worker.forms.base import Ballot
from podyard_proto.job import DEFAULT_CHECKPOINT_S, Checkpointing


class Decision(NamedTuple):
    """What the whole gang does after a step."""

    stop: bool
    checkpoint: bool
    snapshot: bool
    #: Read this step's result before the next is launched. Each of the others implies that too.
    settle: bool
    #: The number of steps from one vote to the next, from now on.
    stride: int


class Agenda:
    """Turns votes, and a job's schedule of checkpoints, into decisions."""

    def __init__(
        self, schedule: Checkpointing, final_step: int, checkpoint_age_s: float, long_stride: int
    ) -> None:
        """`long_stride` is the stride for as long as no worker asks for a vote in every step."""
        self._long_stride = long_stride
        self.stride = 1
        self._every_steps = schedule.every_steps
        #: The step that completes the job. A hook or the end of a stream may bring it forward.
        self.final_step = final_step
        default_s = math.inf if schedule.every_steps else DEFAULT_CHECKPOINT_S
        self._every_s = schedule.every or default_s
        self._checkpointed_at = time.monotonic() - checkpoint_age_s
        #: The result of each vote that has not been acted on, by its step.
        self._votes: dict[int, Ballot] = {}

    @property
    def is_checkpoint_overdue(self) -> bool:
        """Hosts' clocks differ, so this is only a reason to vote for one."""
        return time.monotonic() - self._checkpointed_at >= self._every_s

    def has_vote(self, step: int) -> bool:
        return step % self.stride == 0

    def count(self, step: int, ballots: NDArray[np.floating]) -> None:
        """Take in one step's ballots, one in each row."""
        if len(ballots):
            self._votes[step] = Ballot(*np.asarray(ballots.any(axis=0)).tolist())

    def decide(self, step: int, counted: int, *, is_best: bool = False) -> Decision:
        """What to do with the state after `step` steps. `is_best` is for `keep_best`.

        Only the votes of the first `counted` steps count. This worker may have read later ones,
        but the others need not have.
        """
        votes = [vote for number, vote in self._votes.items() if number < counted]
        is_scheduled = self._every_steps is not None and step % self._every_steps == 0
        # The final checkpoint is not left for membership to order, since the bus may be down.
        is_final = step == self.final_step
        checkpoint = is_scheduled or is_final or is_best or any(v.checkpoint for v in votes)
        snapshot = checkpoint or any(not vote.busy for vote in votes)
        stop = any(vote.stop for vote in votes)
        settle = stop or snapshot or any(vote.slow for vote in votes)
        stride = self.stride
        if votes:
            stride = 1 if votes[-1].every_step else self._long_stride
        return Decision(stop, checkpoint, snapshot, settle, stride)

    def carried_out(self, decision: Decision, counted: int) -> None:
        self._votes = {number: vote for number, vote in self._votes.items() if number >= counted}
        self.stride = decision.stride
        if decision.checkpoint:
            self._checkpointed_at = time.monotonic()
