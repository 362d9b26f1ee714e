"""The template: a process that has imported JAX and traced the program, and forks the workers.

    python -m podyard_executor.worker.template CONTROL

CONTROL is the descriptor of its socket to the executor.

A template never opens a JAX backend, since a process that has one cannot be forked. If loading the
program opens one, or starts a thread, the executor starts another template without the program,
and each worker imports it afresh.
"""

import contextlib
import ctypes
import gc
import os
import select
import signal
import socket
import stat
import sys
import threading
import time
import warnings
from pathlib import Path
from typing import NamedTuple, NoReturn

import jax
import psutil

from podyard_executor.common import protocol
from podyard_executor.common.protocol import (
    Compile,
    Context,
    Exited,
    Launch,
    Loaded,
    LoadProgram,
    Started,
    WorkerEnded,
    Write,
)
from podyard_executor.processes import warden
from podyard_executor.worker import loop, writer
from podyard_executor.worker.devices import jax_internals
from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.devices.gang import SingleProcessGang
from podyard_executor.worker.faults import exit_for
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
    # The garbage collector would touch, and so copy, every page in each child.
    gc.freeze()
    Forker(order.context, plan, control).serve()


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
    if threading.active_count() == 1:
        # Libraries such as OpenBLAS end their threads at a fork, so count after a trial one.
        with warnings.catch_warnings(action="ignore"):
            if (pid := os.fork()) == 0:
                os._exit(0)
        os.waitpid(pid, 0)
        if psutil.Process().num_threads() == 1:
            return ""
    return "starts threads while it loads"


class Forker:
    """The template's main loop: it forks a child for each request, and reports each one's exit.

    A request is three descriptors: the child's socket to the executor, its stdout and its stderr.
    The first order on that socket makes the child a worker, a checkpoint writer or a compiler.
    """

    def __init__(self, context: Context, plan: Plan | None, control: socket.socket) -> None:
        self._context, self._plan, self._control = context, plan, control
        #: The socket of each living child, by its process id.
        self._channels: dict[int, socket.socket] = {}
        #: Processes that the program started as it loaded. They stay when a child is swept up.
        self._helpers = warden.children()
        self._offsets = _file_offsets()

    def serve(self) -> None:
        warden.adopt_orphans()
        ended = warden.watch_children()
        while True:
            if ended in select.select([self._control.fileno(), ended], [], [])[0]:
                os.read(ended, 4096)
                self._report_exits()
                continue
            _, fds, _, _ = socket.recv_fds(self._control, 1, 3)
            if not fds:
                return
            channel = socket.socket(fileno=fds[0])
            with warnings.catch_warnings(action="ignore"):
                pid = os.fork()
            if pid == 0:
                self._run_child(channel, *fds[1:])
            self._channels[pid] = channel
            for fd in fds[1:]:
                os.close(fd)

    def _report_exits(self) -> None:
        """For each child that has ended, kill what it left behind, then tell the executor."""
        for pid, code in warden.reap().items():
            if channel := self._channels.pop(pid, None):
                warden.sweep(pid, self._helpers | set(self._channels))
                with channel, contextlib.suppress(OSError):
                    channel.sendall(protocol.encode(Exited(code)))

    def _run_child(self, connection: socket.socket, stdout: int, stderr: int) -> NoReturn:
        try:
            os.setsid()
            warden.die_with_parent()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for inherited in (self._control, *self._channels.values()):
                os.close(inherited.detach())
            for source, target in ((stdout, 1), (stderr, 2)):
                os.dup2(source, target)
                os.close(source)
            channel = Channel(connection)
            channel.send(Started(os.getpid()))
            match next(channel.orders(), None):
                case Launch() as launch:
                    # Forks share the offsets of open files, and an earlier worker moved them.
                    for fd, offset in self._offsets.items():
                        os.lseek(fd, offset, os.SEEK_SET)
                    in_good_order = loop.work(self._context, self._plan, channel, launch)
                    if in_good_order and jax.default_backend() == "tpu":
                        _exit_closing_devices()
                case Write() as order:
                    channel.send(WorkerEnded(writer.write(self._context, order, channel)))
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
        jax.config.update("jax_num_cpu_devices", order.devices)
        jax.config.update("jax_enable_compilation_cache", False)
        context = self._context
        plan = self._plan or loop.load_program(context)
        executables = Executables(context, SingleProcessGang(), ahead=True)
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


def _file_offsets() -> dict[int, int]:
    """The position in each file that this process has open for reading, by descriptor."""
    offsets = {}
    for file in psutil.Process().open_files():
        with contextlib.suppress(OSError):
            if getattr(file, "mode", "r") == "r" and stat.S_ISREG(os.fstat(file.fd).st_mode):
                offsets[file.fd] = os.lseek(file.fd, 0, os.SEEK_CUR)
    return offsets


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
