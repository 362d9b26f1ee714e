"""The orders that reach a worker while it runs."""

import os
import threading
import time
from collections.abc import Callable

from podyard_executor.common.protocol import (
    Order,
    Pin,
    RecordProfile,
    Stop,
    Unpin,
    WorkerEnded,
    WriteStacks,
)
from podyard_executor.processes import stack_dumps
from podyard_executor.worker.reporting.channel import Channel
from podyard_executor.worker.reporting.profiler import profiler
from podyard_proto.hosts import Exit


class OrderListener:
    """Receives the executor's orders on a thread of its own, and knows whether to stop.

    A worker that has not begun to step has nothing to lose, so it exits as soon as it is told to
    stop. After that it only votes to stop, and the gang ends together at the end of a step.
    """

    def __init__(
        self,
        channel: Channel,
        unpin: Callable[[int], None],
        pin: Callable[[int], None] = lambda _: None,
    ) -> None:
        self._channel, self._unpin, self._pin = channel, unpin, pin
        self._lock = threading.Lock()
        self._needs_vote = False
        self._stop_requested = False
        #: For a script: whether its last step must go to storage, and what to call at a `Stop`.
        self.must_store = False
        self.on_stop: Callable[[], None] = lambda: None

    @property
    def stop_requested(self) -> bool:
        return self._stop_requested

    def start(self) -> None:
        """Start the thread. It ends the process if the executor goes."""
        threading.Thread(target=self._listen, name="orders", daemon=True).start()

    def request_stop(self, *, store: bool = False) -> None:
        """Vote to stop in the next step. It takes no lock, so a signal handler may call it."""
        self.must_store |= store
        self._stop_requested = True

    def stop_only_by_vote(self) -> None:
        """From here on a peer may finish a step, so stopping takes everybody's agreement."""
        with self._lock:
            self._needs_vote = True

    def obey(self, order: Order) -> None:
        match order:
            case Pin():
                self._pin(order.slot)
            case Unpin():
                self._unpin(order.slot)
            case WriteStacks():
                stack_dumps.write()
            case RecordProfile():
                profiler.record(order)
            case Stop():
                with self._lock:
                    self.request_stop(store=order.store)
                    if not self._needs_vote:
                        self._channel.send(WorkerEnded(Exit("stopped", time=time.time())))
                        os._exit(0)
                self.on_stop()

    def _listen(self) -> None:
        try:
            for order in self._channel.orders():
                self.obey(order)
        finally:
            os._exit(1)  # The executor is gone.
