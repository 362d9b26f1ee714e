"""The template: a process that has imported JAX and traced the program, and forks the workers.

    python -m podyard_executor.worker.template CONTROL

CONTROL is the descriptor of its socket to the executor.

A template never opens a JAX backend, since a process that has one cannot be forked. If loading the
program opens one, or starts a thread, the executor starts another template without the program,
and each worker imports it afresh.
"""

import contextlib
import ctypes
import os
import signal
import socket
import sys
import time
from pathlib import Path
from typing import NamedTuple, NoReturn

import jax

from podyard_executor.common.protocol import (
    Compile,
    Context,
    Launch,
    Loaded,
    LoadProgram,
    Started,
    WorkerEnded,
    Write,
)
from podyard_executor.processes import forking
from podyard_executor.worker import checkpoint_writer, loop
from podyard_executor.worker.devices import jax_internals
from podyard_executor.worker.devices.deviceless_tpu import DescribedGang
from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.devices.gang import SingleProcessGang
from podyard_executor.worker.exit_reasons import exit_for
from podyard_executor.worker.forms.base import Plan
from podyard_executor.worker.reporting.channel import Channel
from podyard_proto.hosts import Exit

#: How long a worker may take to shut its TPU down.
_CLOSING_S = 10


class _Program(NamedTuple):
    """What loading the program gave: its plan, if it worked, and what to tell the executor."""

    plan: Plan | None
    answer: Loaded


def main(control: socket.socket) -> None:
    """Load the program, tell the executor how that went, and fork children until it hangs up."""
    # Neither the program's imports nor any process that they start may take the chips.
    jax.config.update("jax_platforms", "cpu")
    os.environ["JAX_PLATFORMS"] = "cpu"
    signal.signal(signal.SIGTERM, lambda *_: None)  # Only the executor ends a template.
    channel = Channel(control)
    order = next(channel.orders())
    assert isinstance(order, LoadProgram)
    plan, answer = _load(order.context) if order.program else _Program(None, Loaded())
    channel.send(answer)
    if answer.why_not_forkable:
        os._exit(0)
    child = Child(order.context, plan)
    child.run(forking.serve(control))


def _load(context: Context) -> _Program:
    try:
        plan = loop.load_program(context)
    except BaseException as error:
        failure = exit_for(error)
        if jax_internals.backend_is_open() and failure.kind != "fatal":
            # The program may have failed only for lack of the devices that a worker will have.
            return _Program(None, Loaded(why_not_forkable=_why_unsafe_to_fork()))
        print(failure.detail, file=sys.stderr)
        return _Program(None, Loaded(failure=failure))
    answer = Loaded(
        plan.max_devices, _why_unsafe_to_fork(), device_counts=plan.device_counts, exact=plan.exact
    )
    return _Program(plan, answer)


def _why_unsafe_to_fork() -> str:
    """What the program has done that a fork would break, or "" if nothing."""
    if jax_internals.backend_is_open():
        return "opens the JAX backend while it loads (it makes a JAX array or asks for devices)"
    threads = forking.other_threads()
    return threads and f"starts threads while it loads ({threads})"


class Child:
    """A fork of the template, whose first order makes it a worker, a writer or a compiler."""

    def __init__(self, context: Context, plan: Plan | None) -> None:
        """Call this in the template, and `run` in the fork."""
        self._context, self._plan = context, plan
        self._offsets = forking.file_offsets()

    def run(self, connection: socket.socket) -> NoReturn:
        try:
            channel = Channel(connection)
            channel.send(Started(os.getpid()))
            match next(channel.orders(), None):
                case Launch() as launch:
                    forking.rewind(self._offsets)
                    in_good_order = loop.work(self._context, self._plan, channel, launch)
                    if in_good_order and jax.default_backend() == "tpu":
                        _exit_closing_devices()
                case Write() as order:
                    channel.send(
                        WorkerEnded(checkpoint_writer.write(self._context, order, channel))
                    )
                case Compile() as request:
                    self._compile(request)
                    channel.send(WorkerEnded(Exit("finished", time=time.time())))
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        finally:
            os._exit(0)

    def _compile(self, order: Compile) -> None:
        """Compile the program for a size that the job may soon have, on devices that stand in."""
        _lower_priority()
        os.environ.setdefault("PJRT_NPROC", str(order.threads))
        jax.config.update("jax_num_cpu_devices", 1 if order.slice else order.devices)
        jax.config.update("jax_enable_compilation_cache", False)
        context = self._context
        plan = self._plan or loop.load_program(context)
        gang = DescribedGang(order.slice, order.slices) if order.slice else SingleProcessGang()
        executables = Executables(context, gang, ahead=True)
        try:
            plan.compile_ahead(executables)
        finally:
            executables.wait_until_stored()


def _exit_closing_devices() -> None:
    """Exit in a way that lets libtpu shut down, or else the chips may not start the next time.

    The worker has told how it ended, so it does no harm if this crashes or is cut short. Other
    devices need nothing of the kind, and their next generation would only wait for it.
    """
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_CLOSING_S)
    jax_internals.close_backends()
    # Unlike `os._exit`, this runs libtpu's own exit handlers. Python's belong to the template.
    ctypes.CDLL(None).exit(0)


def _lower_priority() -> None:
    """Let workers have the processor first, though not so much that this process starves."""
    os.nice(10)
    # With Linux's autogroups, `nice` counts only inside a session, and each child has its own.
    with contextlib.suppress(OSError):
        Path("/proc/self/autogroup").write_text("10")


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
