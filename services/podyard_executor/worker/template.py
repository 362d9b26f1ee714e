"""The template: a process that has imported JAX and traced the program, and forks the workers.

    python -m podyard_executor.worker.template CONTROL

It never opens a backend, since that cannot be forked. If loading the program does, or starts a
thread, the executor starts another template without it, and each worker imports it afresh.
"""

import contextlib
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
from typing import NoReturn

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
from podyard_executor.common.slots import Slot
from podyard_executor.processes import warden
from podyard_executor.worker import loop
from podyard_executor.worker.devices import jax_internals
from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.devices.gang import Alone
from podyard_executor.worker.faults import exit_for
from podyard_executor.worker.forms.base import Plan
from podyard_executor.worker.forms.loading import load_plan
from podyard_executor.worker.reporting.link import Channel
from podyard_executor.worker.snapshots import sharded_format
from podyard_executor.worker.state import checkpoints
from podyard_executor.worker.state.arrays import unpack
from podyard_proto.hosts import Exit


def main(control: socket.socket) -> None:
    # Whatever the program does at import, it must not take the chips; nor may what it starts.
    jax.config.update("jax_platforms", "cpu")
    os.environ["JAX_PLATFORMS"] = "cpu"
    signal.signal(signal.SIGTERM, lambda *_: None)  # The executor says when to go.
    channel = Channel(control)
    order = next(channel.orders())
    assert isinstance(order, LoadProgram)
    plan, loaded = _load(order.context) if order.program else (None, Loaded())
    channel.send(loaded)
    if loaded.fresh:
        os._exit(0)
    # Collections in the children would touch, and so copy, every page.
    gc.freeze()
    Forker(order.context, plan, control).serve()


def _load(context: Context) -> tuple[Plan | None, Loaded]:
    try:
        plan = load_plan(context.spec, Path(context.executables).with_name("shapes"))
    except BaseException as error:
        failure = exit_for(error)
        if jax_internals.backend_is_open() and failure.kind != "fatal":
            # It may only have missed the devices that a worker will have.
            return None, Loaded(fresh=_unsafe_to_fork())
        print(failure.detail, file=sys.stderr)
        return None, Loaded(failure=failure)
    return plan, Loaded(plan.max_devices, _unsafe_to_fork(), device_counts=plan.device_counts)


def _unsafe_to_fork() -> str:
    if jax_internals.backend_is_open():
        return "opens the JAX backend while it loads (it makes a JAX array or asks for devices)"
    if threading.active_count() == 1:
        # Libraries that can be forked, such as OpenBLAS, end their threads when it happens.
        with warnings.catch_warnings(action="ignore"):
            if (pid := os.fork()) == 0:
                os._exit(0)
        os.waitpid(pid, 0)
        if psutil.Process().num_threads() == 1:
            return ""
    return "starts threads while it loads"


class Forker:
    def __init__(self, context: Context, plan: Plan | None, control: socket.socket) -> None:
        self._context, self._plan, self._control = context, plan, control
        self._channels: dict[int, socket.socket] = {}
        #: Processes that the program started as it loaded.
        self._helpers = warden.children()
        self._offsets = _file_offsets()

    def serve(self) -> None:
        warden.adopt_orphans()
        ended = warden.watch_children()
        while True:
            if ended in select.select([self._control.fileno(), ended], [], [])[0]:
                os.read(ended, 4096)
                self._bury()
                continue
            _, fds, _, _ = socket.recv_fds(self._control, 1, 3)
            if not fds:
                return
            channel = socket.socket(fileno=fds[0])
            with warnings.catch_warnings(action="ignore"):
                pid = os.fork()
            if pid == 0:
                self._be_child(channel, *fds[1:])
            self._channels[pid] = channel
            for fd in fds[1:]:
                os.close(fd)

    def _bury(self) -> None:
        for pid, code in warden.reap().items():
            if channel := self._channels.pop(pid, None):
                warden.sweep(pid, self._helpers | set(self._channels))
                with channel, contextlib.suppress(OSError):
                    channel.sendall(protocol.encode(Exited(code)))

    def _be_child(self, connection: socket.socket, stdout: int, stderr: int) -> NoReturn:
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
                    # An earlier worker moved the program's open files, whose offsets we share.
                    for fd, offset in self._offsets.items():
                        os.lseek(fd, offset, os.SEEK_SET)
                    loop.work(self._context, self._plan, channel, launch)
                case Write() as order:
                    channel.send(WorkerEnded(self._write(order)))
                case Compile() as ahead:
                    self._compile(ahead)
                    channel.send(WorkerEnded(Exit("finished", time=time.time())))
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        finally:
            os._exit(0)

    def _compile(self, order: Compile) -> None:
        _give_way()
        os.environ.setdefault("PJRT_NPROC", str(order.threads))
        jax.config.update("jax_num_cpu_devices", order.devices)
        jax.config.update("jax_enable_compilation_cache", False)
        context = self._context
        plan = self._plan or load_plan(context.spec, Path(context.executables).with_name("shapes"))
        plan.compile_ahead(Executables(context, Alone()))

    def _write(self, order: Write) -> Exit:
        _give_way()
        slot = Slot(self._context.slots[order.slot])
        try:
            if order.cut:
                state = sharded_format.PartReader(self._context, slot.step, order.cut).state
            else:
                state = unpack(slot.step, slot.body())
            checkpoints.write(order.path, state)
        except Exception as error:
            return Exit("error", _first_cause(error), time.time())
        return Exit("finished", time=time.time())


def _give_way() -> None:
    """To the workers, though not so far as to starve on a busy host."""
    os.nice(10)
    with contextlib.suppress(OSError):  # Linux may weigh a session as a whole.
        Path("/proc/self/autogroup").write_text("10")


def _file_offsets() -> dict[int, int]:
    offsets = {}
    for file in psutil.Process().open_files():
        with contextlib.suppress(OSError):
            if getattr(file, "mode", "r") == "r" and stat.S_ISREG(os.fstat(file.fd).st_mode):
                offsets[file.fd] = os.lseek(file.fd, 0, os.SEEK_CUR)
    return offsets


def _first_cause(error: BaseException) -> str:
    # TensorStore buries the cause in a page of context.
    for cause in ("No space left on device", "Disk quota exceeded", "File too large"):
        if cause in str(error):
            return cause
    return f"{type(error).__name__}: {error}".partition("\n")[0][:300]


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
