"""Reading data in the background: high priority before normal, and normal before low.

The next step is high, an evaluation is normal, and reading further ahead is low. One thread does
all of a worker's reading, so a dataset need not be safe for threads.
"""

import collections
import enum
import functools
import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from podyard_executor.worker.reporting.stopwatch import stopwatch

T = TypeVar("T")

_STEPS_AHEAD = 3


class Priority(enum.IntEnum):
    HIGH = 0
    NORMAL = 1
    LOW = 2


@dataclass(eq=False)
class ReadRequest(Generic[T]):
    """One call that the reader thread is to make."""

    load: Callable[[], T]
    #: The priority may be changed while the request waits.
    priority: Priority
    future: Future[T] = field(default_factory=Future)
    #: How long the call took.
    seconds: float = 0.0


class ReaderThread:
    """A thread that serves read requests by priority, and the oldest first among equals."""

    def __init__(self) -> None:
        self._waiting: list[ReadRequest[Any]] = []
        self._changed = threading.Condition()
        threading.Thread(target=self._serve, name="prefetch", daemon=True).start()

    def submit(self, load: Callable[[], T], priority: Priority = Priority.NORMAL) -> ReadRequest[T]:
        request = ReadRequest(load, priority)
        with self._changed:
            self._waiting.append(request)
            self._changed.notify()
        return request

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                request = min(self._waiting, key=lambda waiting: waiting.priority)
                self._waiting.remove(request)
            if request.future.set_running_or_notify_cancel():
                began = time.monotonic()
                try:
                    result = request.load()
                except BaseException as error:
                    request.future.set_exception(error)
                else:
                    request.seconds = time.monotonic() - began
                    request.future.set_result(result)


@functools.cache
def reader() -> ReaderThread:
    """This process's reader."""
    return ReaderThread()


os.register_at_fork(after_in_child=reader.cache_clear)


class Prefetch(Generic[T]):
    """Loads steps in order, a few ahead. An error is raised at the step that it belongs to."""

    def __init__(
        self, load: Callable[[int], T], steps: Iterable[int], priority: Priority = Priority.HIGH
    ) -> None:
        """The next step is read at `priority`, and the steps after it at low priority."""
        self._load, self._steps, self._priority = load, iter(steps), priority
        self._ahead: collections.deque[ReadRequest[T]] = collections.deque()
        #: How long the step last taken took to load.
        self.seconds = 0.0
        self._fill()

    def is_ready(self, timeout_s: float) -> bool:
        """Whether the next step's data has been read within this time."""
        request = self._ahead[0]
        request.priority = Priority.HIGH
        return request.future.done() or bool(wait([request.future], timeout_s).done)

    def take(self) -> T:
        """Wait for the next step's data."""
        request = self._ahead.popleft()
        request.priority = Priority.HIGH  # Devices are waiting for it.
        with stopwatch.timing("data"):
            result = request.future.result()
        self.seconds = request.seconds
        self._fill()
        return result

    def close(self) -> None:
        """Cancel the reads that have not begun."""
        while self._ahead:
            self._ahead.pop().future.cancel()

    def _fill(self) -> None:
        if self._ahead:
            self._ahead[0].priority = self._priority
        while len(self._ahead) < _STEPS_AHEAD and (step := next(self._steps, None)) is not None:
            priority = Priority.LOW if self._ahead else self._priority
            self._ahead.append(reader().submit(functools.partial(self._load, step), priority))
