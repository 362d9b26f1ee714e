"""A script's steps, from its calls of `report` to the progress that a program would send."""

import collections
import math
import os
import sys
import threading
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from podyard_executor.common.protocol import Context, Launch
from podyard_executor.worker.reporting.profiler import profiler
from podyard_executor.worker.reporting.progress import ProgressReporter, StepReport, Workload
from podyard_executor.worker.reporting.stopwatch import stopwatch
from podyard_proto.accounting import Spent
from podyard_proto.parsing import InvalidInput

if TYPE_CHECKING:
    from podyard_executor.worker.reporting.tensorboard import TensorBoardWriter

_READ_EVERY_S = 0.1
#: With this many reports unread, the script reads them itself, and so waits for its devices.
_MOST_UNREAD = 10_000
#: A script runs ahead of its devices in bursts, so a step's time is the mean of this many.
_TIMED_STEPS = 50
_TRIAL_REPORTS = 5


class _Unread(NamedTuple):
    """A report whose metrics may still be on their way from a device."""

    step: int
    time: float
    step_s: float
    spent: Spent
    metrics: dict[str, Any]


class StepLog:
    """Takes a script's reports without waiting for its devices, and reads them on a thread.

    A step counts as finished once its metrics have arrived.
    """

    def __init__(
        self, context: Context, launch: Launch, progress: ProgressReporter, *, leads: bool
    ) -> None:
        """The worker that `leads` is the one whose metrics the job shows."""
        self._generation, self._progress = launch.generation, progress
        self._wants_tensorboard = leads and context.spec.tensorboard
        self._tensorboard: TensorBoardWriter | None = None
        self._unread: collections.deque[_Unread] = collections.deque()
        self._recent: collections.deque[tuple[int, float]] = collections.deque(maxlen=_TIMED_STEPS)
        self._reading = threading.Lock()
        self._is_closed = False
        #: For the job's status, by topic.
        self.warnings: dict[str, str] = {}
        #: The step of the newest report.
        self.step: int | None = None
        self._holder = _Holder()
        start = launch.generation.source.step if launch.generation.source else 0
        progress.restored(start, Workload(steps=context.spec.steps or 0), self.warnings)

    def add(self, step: int, metrics: Mapping[str, object]) -> None:
        """Record a step, or more metrics of the last one."""
        held = {name: self._holder.hold(name, value) for name, value in metrics.items()}
        is_first, now = self.step is None, time.monotonic()
        if self.step is not None and step < self.step:
            self._recent.clear()
        if step != self.step:
            self._recent.append((step, now))
        oldest, then = self._recent[0]
        step_s = (now - then) / (step - oldest) if step > oldest else 0.0
        self.step = profiler.reported_step = step
        self._unread.append(_Unread(step, time.time(), step_s, stopwatch.read(), held))
        self.carry_on()
        if is_first:
            threading.Thread(target=self._read_for_ever, name="reports", daemon=True).start()
        elif len(self._unread) > _MOST_UNREAD:
            self.read()

    def carry_on(self) -> None:
        """Count the time from now on as the next step's."""
        if self.step is not None:
            self._progress.enter("computing")
            stopwatch.switch("repeated" if self.step < self._generation.reached else "productive")

    def read(self) -> None:
        """Wait for the metrics of all reports so far, and pass them on."""
        with self._reading:
            while self._unread and not self._is_closed:
                report = self._unread.popleft()
                try:
                    metrics = {name: _number(value) for name, value in report.metrics.items()}
                except (RuntimeError, ValueError):
                    continue  # The step failed on its device, and the script will hear of that.
                self._pass_on(report, metrics)

    def close(self) -> None:
        """Read what is left. After this no thread touches JAX, which is about to shut down."""
        self.read()
        self._is_closed = True
        if self._tensorboard:
            self._tensorboard.close()

    def _pass_on(self, report: _Unread, metrics: dict[str, float | None]) -> None:
        stepped = StepReport(metrics, report.step_s, 0, "success", (), self.warnings)
        self._progress.stepped_to(report.step, stepped, report.time, report.spent)
        if self._wants_tensorboard and metrics:
            if self._tensorboard is None:
                from podyard_executor.worker.reporting.tensorboard import TensorBoardWriter

                folder, number = os.environ["PODYARD_CHECKPOINT_DIR"], self._generation.number
                self._tensorboard = TensorBoardWriter(folder, number, report.step - 1)
            self._tensorboard.add(report.step, metrics)

    def _read_for_ever(self) -> None:
        while not self._is_closed:
            self.read()
            time.sleep(_READ_EVERY_S)


class _Holder:
    """Keeps metrics until their devices have produced them.

    The next step may donate a metric's array, as it would a counter in the state. A copy costs a
    third of a millisecond, so a metric is copied only until it is known not to be donated.
    """

    def __init__(self) -> None:
        #: For each metric, its last array, and how many in a row have outlived the next report.
        self._last: dict[str, tuple[Any, float]] = {}

    def hold(self, name: str, value: Any) -> Any:
        """A metric as a float or as a device's array. Raises `InvalidInput`."""
        jax = sys.modules.get("jax")
        if jax and isinstance(value, jax.core.Tracer):
            raise InvalidInput(f"report: {name} is being traced; call report outside jit")
        if math.prod(shape := getattr(value, "shape", ())) != 1:
            raise InvalidInput(f"report: {name} must be one number, not of shape {tuple(shape)}")
        if not (jax and isinstance(value, jax.Array)):
            return _plain(name, value.item() if shape else value)
        if len(self._last) >= _MOST_UNREAD:
            self._last.clear()
        last, survivors = self._last.get(name, (value, 0))
        self._last[name] = value, (survivors := -math.inf if last.is_deleted() else survivors + 1)
        if survivors > _TRIAL_REPORTS:
            return value
        return jax.device_put(value.addressable_data(0), may_alias=False)


def _plain(name: str, value: Any) -> float:
    try:
        if not isinstance(value, str | bytes):
            return math.nan if value is None else float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise InvalidInput(f"report: {name} must be a number, not {value!r:.80}")


def _number(value: Any) -> float | None:
    if not isinstance(value, float):
        value = math.nan if value.is_deleted() else value.item().real
    number = float(value)
    return number if math.isfinite(number) else None
