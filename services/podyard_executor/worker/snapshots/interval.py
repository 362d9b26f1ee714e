"""How often to take a snapshot.

A job loses time in two ways: each snapshot stalls its devices, and each failure undoes half an
interval of work on average. The sum is least at an interval of sqrt(2 * stall * time between
failures), as Young (1974) and Daly (2006) showed for checkpoints.
"""

import collections
import math

#: A job is taken to have run this long, and failed once, before it began. So a new job snapshots
#: often, and one that proves steady less and less often.
_ASSUMED_RUN_S = 120.0
#: Hashing and replication stall no device, but they take cores and the network from the job. So
#: they may run for at most this share of the time.
_MOST_BUSY = 0.1
_COSTS_REMEMBERED = 5


class SnapshotInterval:
    """Works out when a worker's next snapshot is due, from the costs of its last few."""

    def __init__(self, failures: int, ran_s: float, now: float) -> None:
        """The job has had `failures` in the `ran_s` seconds that it ran before `now`."""
        self._failures, self._started_at = failures, now - ran_s
        self._stalls_s: collections.deque[float] = collections.deque(maxlen=_COSTS_REMEMBERED)
        self._durations_s: collections.deque[float] = collections.deque(maxlen=_COSTS_REMEMBERED)

    def record(self, began: float, copied: float, sealed: float) -> float:
        """Take in the times of a snapshot's stages, and return when the next one is due."""
        self._stalls_s.append(copied - began)
        self._durations_s.append(sealed - began)
        between_failures_s = (_ASSUMED_RUN_S + sealed - self._started_at) / (1 + self._failures)
        # The least of the recent costs is used, since a busy host can make any one of them long,
        # and a slot's first use also pays for its pages of memory.
        best_s = math.sqrt(2 * min(self._stalls_s) * between_failures_s)
        return began + max(best_s, min(self._durations_s) / _MOST_BUSY)
