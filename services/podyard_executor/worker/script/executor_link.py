"""A script's connection to its executor, and `podyard.report`."""

import atexit
import contextlib
import faulthandler
import operator
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any, SupportsIndex

from msgspec.structs import replace

from podyard_executor.common import protocol, script_files
from podyard_executor.common.protocol import Attach, Attached, Role, WorkerEnded
from podyard_executor.worker.exit_reasons import exit_for
from podyard_executor.worker.reporting.channel import Channel
from podyard_executor.worker.reporting.orders import OrderListener
from podyard_executor.worker.reporting.progress import ProgressReporter
from podyard_executor.worker.script.step_log import StepLog
from podyard_executor.worker.snapshots.pinned_slots import PinnedSlots
from podyard_proto.hosts import Exit
from podyard_proto.parsing import InvalidInput

_MOST_DESCRIPTORS = 64


def report(step: SupportsIndex, **metrics: Any) -> None:
    """Tell Podyard that the script has finished `step`, and with which metrics.

    That gives the job its progress, history and goodput, and lets a hang be noticed. A metric is a
    number or a device's scalar, which is not waited for. Outside a job this does nothing.
    """
    if link := connect():
        try:
            number = operator.index(step)
        except TypeError:
            number = -1
        if not 0 <= number < 2**62:
            raise InvalidInput(f"report: the step must be a whole number from 0, not {step!r:.80}")
        link.report(number, metrics)


class Link:
    """What a script has of a program's worker: its context, orders, slots and progress reports."""

    def __init__(self, channel: Channel, attached: Attached, place: int) -> None:
        """`place` is this process's index in JAX, or else its rank. Place 0 leads."""
        self.channel, self.place = channel, place
        self.context, self.launch = attached.context, attached.launch
        self.pinned = PinnedSlots(channel, self.launch.pinned)
        self.orders = OrderListener(channel, self.pinned.unpin, self.pinned.hold)
        self.progress = ProgressReporter(channel, self.launch, leads=place == 0)
        self.steps = StepLog(self.context, self.launch, self.progress, leads=place == 0)
        #: Called on the script's own thread, once after each step that it reports or saves.
        self.after_step: list[Callable[[int], object]] = []
        #: Called as the script exits by itself, while JAX still works.
        self.at_exit: list[Callable[[], object]] = []
        self.role = Role()
        #: Whether the executor has been told why the script exits.
        self.has_ended = False
        self._has_reported = self._has_failed = False

    def start(self) -> None:
        self.orders.stop_only_by_vote()
        self.orders.start()
        self.progress.start()
        if signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL:
            faulthandler.register(signal.SIGUSR1, 2)  # The executor asks a hung worker for stacks.
        self._usual_excepthook, sys.excepthook = sys.excepthook, self._on_exception
        # JAX was imported first, so its own shutdown comes after this.
        atexit.register(self._close)

    def report(self, step: int, metrics: dict[str, Any]) -> None:
        self._has_reported = True
        self._step(step, metrics)
        # What a script does after its last step may take any time.
        self.declare(is_watched=step != self.context.spec.steps)

    def saw_save(self, step: int) -> None:
        """In a script that never calls `report`, each `save` stands for a step."""
        if not self._has_reported and step != self.steps.step:
            self._step(step, {})

    def enter_saving(self) -> None:
        """Count the time until `steps.carry_on` as saving, which is neither goodput nor a hang."""
        if self.steps.step is not None:
            self.progress.enter("saving")

    def declare(self, **changes: bool) -> None:
        """Tell the executor of a change in the script's `Role`."""
        if any(getattr(self.role, name) != value for name, value in changes.items()):
            self.role = replace(self.role, **changes)
            self.channel.send(self.role)

    def warn(self, topic: str, text: str) -> None:
        """Put a warning in the job's status, and once in its log."""
        if topic not in self.steps.warnings:
            self.steps.warnings[topic] = text
            if self.place == 0:
                print(f"podyard: {text}", file=sys.stderr)

    def end(self, exit: Exit) -> None:
        """Say why the script is about to exit. Its exit code then counts for nothing."""
        if not self.has_ended:
            self.has_ended = True
            self.progress.end(exit)

    def _step(self, step: int, metrics: dict[str, Any]) -> None:
        before = self.steps.step
        if before is None:
            script_files.save_imports(self.context.executables)
        self.steps.add(step, metrics)
        if step != before:
            for hook in self.after_step:
                hook(step)

    def _on_exception(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        self._usual_excepthook(kind, error, trace)
        if _link is self and is_distributed():
            # JAX's shutdown would now wait minutes for peers that wait for this worker.
            self._has_failed = True
            threading.Thread(target=self.steps.read, daemon=True).start()
            with contextlib.suppress(OSError):
                self.channel.send(WorkerEnded(exit_for(error)))

    def _close(self) -> None:
        if _link is self and not self._has_failed:
            self.declare(is_watched=False)
            self.steps.close()
            self.progress.send()
            for hook in self.at_exit:
                hook()


_link: Link | None = None
_has_tried = False
_connecting = threading.Lock()


def connect() -> Link | None:
    """This process's link. There is none outside a command, or if another of its processes has one.

    Raises `InvalidInput` if the executor is of another release than this Podyard.
    """
    global _link, _has_tried
    if not _has_tried:
        with _connecting:
            if not _has_tried and (variable := os.environ.get(script_files.LINK_VARIABLE)):
                _link = _attach(*script_files.parse_link(variable))
            _has_tried = True
    return _link


def _attach(address: str, secret: str) -> Link | None:
    place = sys.modules["jax"].process_index() if is_distributed() else None
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(address)
        connection.sendall(protocol.encode(Attach(secret, os.getpid(), place)))
        accepted, slots, _, _ = socket.recv_fds(connection, 1, _MOST_DESCRIPTORS)
    except OSError:
        accepted = b""
    if not accepted:
        connection.close()
        return None
    for fd in slots:
        os.set_inheritable(fd, False)
    channel = Channel(connection)
    try:
        attached = next(channel.orders())
    except (ValueError, StopIteration) as error:
        raise InvalidInput(
            f"this script's Podyard cannot talk to its host's; install the same release: {error}"
        ) from None
    assert isinstance(attached, Attached)
    attached = replace(attached, context=replace(attached.context, slots=tuple(slots)))
    link = Link(channel, attached, attached.launch.rank if place is None else place)
    link.start()
    os.register_at_fork(after_in_child=lambda: _forget(connection))
    return link


def _forget(connection: socket.socket) -> None:
    """A fork of the script, such as a data loader's, has neither its threads nor its link."""
    global _link
    if _link:
        _link = None
        os.close(connection.detach())


def is_distributed() -> bool:
    """Whether the script has called `jax.distributed.initialize`."""
    distributed = getattr(sys.modules.get("jax"), "distributed", None)
    # Releases of JAX before 0.5 cannot say.
    return bool(getattr(distributed, "is_initialized", bool)())
