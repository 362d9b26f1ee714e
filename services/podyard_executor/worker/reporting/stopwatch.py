"""Where a worker's time goes. Its main thread is always in exactly one part of the goodput."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from typing import Literal, get_args

from podyard_proto.accounting import Goodput, Spent

Part = Literal["productive", "startup", "compile", "data", "saving", "repeated"]


class Stopwatch:
    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._seconds = dict.fromkeys(get_args(Part), 0.0)
        self._part: Part = "startup"
        self._since, self._thread = time.monotonic(), threading.get_ident()

    def switch(self, part: Part) -> None:
        """What other threads do meanwhile holds up no step, so it does not count."""
        if threading.get_ident() == self._thread:
            now = time.monotonic()
            self._seconds[self._part] += now - self._since
            self._part, self._since = part, now

    @contextlib.contextmanager
    def timing(self, part: Part) -> Iterator[None]:
        """Also a decorator."""
        before = self._part
        self.switch(part)
        try:
            yield
        finally:
            self.switch(before)

    def read(self) -> Spent:
        self.switch(self._part)
        return Spent(Goodput(**{f"{part}_s": s for part, s in self._seconds.items()}), time.time())


stopwatch = Stopwatch()
os.register_at_fork(after_in_child=stopwatch.restart)
