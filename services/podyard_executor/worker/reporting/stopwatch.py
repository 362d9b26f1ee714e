"""Where a worker's time goes, for the job's goodput."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from typing import Literal, get_args

from podyard_proto.accounting import Goodput, Spent

#: Each has a field in `Goodput`.
Activity = Literal["productive", "startup", "compile", "data", "saving", "repeated"]


class Stopwatch:
    """Divides the time of a worker's main thread among activities: always exactly one at a time.

    Calls from other threads are ignored, since what those do holds up no step.
    """

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        """Start from zero, with the calling thread as the main one."""
        self._seconds = dict.fromkeys(get_args(Activity), 0.0)
        self._activity: Activity = "startup"
        self._since, self._thread = time.monotonic(), threading.get_ident()

    def switch(self, activity: Activity) -> None:
        if threading.get_ident() == self._thread:
            now = time.monotonic()
            self._seconds[self._activity] += now - self._since
            self._since, self._activity = now, activity

    @contextlib.contextmanager
    def timing(self, activity: Activity) -> Iterator[None]:
        """Count a block or a decorated function as `activity`, then go back to the one before."""
        before = self._activity
        self.switch(activity)
        try:
            yield
        finally:
            self.switch(before)

    def time_in(self, activity: Activity) -> float:
        """How long the main thread has now been at `activity`; 0 if it is not. For any thread."""
        return time.monotonic() - self._since if self._activity == activity else 0.0

    def read(self) -> Spent:
        self.switch(self._activity)
        seconds = {f"{activity}_s": total for activity, total in self._seconds.items()}
        return Spent(Goodput(**seconds), time.time())


#: The process's one stopwatch. A worker's starts when the template forks it.
stopwatch = Stopwatch()
os.register_at_fork(after_in_child=stopwatch.restart)
