"""A worker's line to its executor: orders in, pulses out, each on a thread of its own."""

import collections
import os
import socket
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import BinaryIO

from podyard_executor.common import protocol
from podyard_executor.common.protocol import Launch, Order, Stop, Unpin, WorkerEnded, WorkerProgress
from podyard_executor.worker.reporting.partitions import PartitionTracker
from podyard_executor.worker.reporting.stopwatch import stopwatch
from podyard_proto.accounting import Spent
from podyard_proto.base import Message
from podyard_proto.hosts import Exit, Phase
from podyard_proto.output import Outcome, Row

_PULSE_S = 0.1
_RECENT_STEPS = 15
_TRACKED_S = 1.0


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._lines: BinaryIO = connection.makefile("rb")
        self._lock = threading.Lock()

    def send(self, message: Message) -> None:
        with self._lock:
            self._connection.sendall(protocol.encode(message))

    def orders(self) -> Iterator[Order]:
        return (protocol.decode_order(line) for line in self._lines if line.strip())


class Link:
    def __init__(self, channel: Channel, launch: Launch) -> None:
        self.channel = channel
        self.stop_wanted = False
        #: Slots that the executor is writing as checkpoints; `unpinned` tells of changes.
        self.pinned = set(launch.pinned)
        self.unpinned = threading.Condition()
        self.partitions = self.steps = self.batch_size = 0
        #: Not called before the first step, which it would hold up.
        self.step_flops: Callable[[], float] = float
        self._account_so_far: Spent | None = None
        self.devices: Sequence[str] = ()
        self.tracker: PartitionTracker | None = None
        self.warnings: Mapping[str, str] = {}
        self._launch = launch
        self._lock = threading.Lock()
        self._committed = False
        self._phase: tuple[Phase, float] = "starting", time.monotonic()
        self._step = launch.generation.source.step if launch.generation.source else 0
        self._spent: dict[Phase, float] = collections.defaultdict(float)
        self._steps_taken = 0
        self._metrics: dict[str, float | None] = {}
        self._rows: list[Row] = []
        self._stepping_s = 0.0
        self._tracked_at = time.monotonic()
        self._by_device: collections.Counter[str] = collections.Counter()
        #: The steps since the last pulse, by their shares: no step should loop over all devices.
        self._dealt: collections.Counter[tuple[int, ...]] = collections.Counter()
        self._times: collections.deque[tuple[float, float]] = collections.deque(
            maxlen=_RECENT_STEPS
        )
        threading.Thread(target=self._listen, name="orders", daemon=True).start()
        threading.Thread(target=self._beat, name="pulse", daemon=True).start()

    def enter(self, phase: Phase) -> None:
        (before, since), now = self._phase, time.monotonic()
        self._spent[before] += now - since
        self._phase = phase, now
        if phase == "saving":
            stopwatch.switch("saving")
        elif phase != "starting":
            is_repeat = self._step < self._launch.generation.reached
            stopwatch.switch("repeated" if is_repeat else "productive")

    def restored(self, step: int) -> None:
        self._step = step

    def commit(self) -> None:
        """From here on a peer may finish a step, so stopping takes everybody's agreement."""
        with self._lock:
            self._committed = True

    def stepped(
        self,
        metrics: dict[str, float | None],
        step_s: float,
        partition_s: float,
        outcome: Outcome,
        shares: Sequence[int],
    ) -> None:
        """`shares` has the number of partitions of each of `devices`."""
        with self._lock:
            self._step += 1
            self._steps_taken += 1
            self._stepping_s += step_s
            self._account_so_far = stopwatch.read()
            # An evaluation's results stand until the next.
            self._metrics = self._metrics | metrics
            self._times.append((step_s, partition_s))
            if self._launch.rank == 0:
                number = self._launch.generation.number
                self._rows.append(Row(self._step, time.time(), number, metrics, outcome))
                self._dealt[tuple(shares)] += 1
        if self._steps_taken == 1:
            self._pulse()
            self._account()

    def _account(self) -> None:
        self.enter(self._phase[0])
        if self._launch.rank == 0:
            parts = ", ".join(f"{phase} {spent:.3f} s" for phase, spent in self._spent.items())
            print(f"podyard: took its first step: {parts}", file=sys.stderr)

    def end(self, exit: Exit) -> None:
        if exit.kind in ("finished", "stopped"):
            self._account_so_far = stopwatch.read()
        self._pulse()
        self.channel.send(WorkerEnded(exit))

    def _pulse(self) -> None:
        tracked = []
        flops = self.step_flops() if self._steps_taken > 1 and self._launch.rank == 0 else 0
        if self.tracker and time.monotonic() >= self._tracked_at + _TRACKED_S:
            tracked, self._tracked_at = self.tracker.report(), time.monotonic()
        with self._lock:
            phase, since = self._phase
            medians = [statistics.median(column) for column in zip(*self._times, strict=True)]
            step_s, partition_s = medians or (0.0, 0.0)
            rows, self._rows = self._rows, []
            for shares, steps in self._dealt.items():
                for device, count in zip(self.devices, shares, strict=True):
                    self._by_device[device] += steps * count
            self._dealt.clear()
            self.channel.send(
                WorkerProgress(
                    phase,
                    time.monotonic() - since,
                    self._step,
                    self._steps_taken,
                    self._metrics,
                    step_s,
                    partition_s,
                    self.partitions,
                    rows,
                    self.steps,
                    self._stepping_s / max(self._steps_taken, 1),
                    self._by_device,
                    dict(self.warnings),
                    tracked,
                    batch_size=self.batch_size,
                    step_flops=flops,
                    spent=self._account_so_far,
                    stages=list(self.tracker.stages.values()) if self.tracker and tracked else [],
                )
            )

    def _beat(self) -> None:
        try:
            while True:
                time.sleep(_PULSE_S)
                self._pulse()
        except OSError:
            os._exit(1)

    def _listen(self) -> None:
        try:
            for order in self.channel.orders():
                if isinstance(order, Stop):
                    self._stop()
                elif isinstance(order, Unpin):
                    with self.unpinned:
                        self.pinned.discard(order.slot)
                        self.unpinned.notify_all()
        finally:
            os._exit(1)  # The executor is gone.

    def _stop(self) -> None:
        with self._lock:
            self.stop_wanted = True
            if not self._committed:
                self.channel.send(WorkerEnded(Exit("stopped", time=time.time())))
                os._exit(0)
