"""The inside of a template: telling whether a process is safe to fork, and forking on request."""

import contextlib
import gc
import os
import select
import signal
import socket
import stat
import threading
import warnings
from pathlib import Path

import psutil

from podyard_executor.common import protocol
from podyard_executor.common.protocol import Exited
from podyard_executor.processes import warden


def other_threads() -> str:
    """The names of the threads that a fork would lose; empty if there are none."""
    me = threading.current_thread()
    if names := {thread.name for thread in threading.enumerate() if thread is not me}:
        return ", ".join(sorted(names)[:3])
    if _count_threads() == 1:
        return ""
    # Libraries such as OpenBLAS end their threads at a fork, so count after a trial one.
    with warnings.catch_warnings(action="ignore"):
        if (pid := os.fork()) == 0:
            os._exit(0)
    os.waitpid(pid, 0)
    if _count_threads() == 1:
        return ""
    for task in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):
            if task.name != str(os.getpid()):
                names.add((task / "comm").read_text().strip())
    return ", ".join(sorted(names)[:3]) or "one with no name"


def _count_threads() -> int:
    return psutil.Process().num_threads()


def serve(control: socket.socket) -> socket.socket:
    """Fork a child for each request on `control`, and report each one's exit.

    A request is three descriptors: the child's socket to the executor, its stdout and its stderr.
    This returns only in a child, with that socket. The template exits when the executor hangs up.
    """
    # The garbage collector would touch, and so copy, every page in each child.
    gc.freeze()
    # The socket of each living child, by its process id.
    channels: dict[int, socket.socket] = {}
    # Processes that were started by imports. They stay when a child is swept up.
    helpers = warden.children()
    warden.adopt_orphans()
    ended = warden.watch_children()
    while True:
        if ended in select.select([control.fileno(), ended], [], [])[0]:
            os.read(ended, 4096)
            _report_exits(channels, helpers)
            continue
        _, fds, _, _ = socket.recv_fds(control, 1, 3)
        if not fds:
            os._exit(0)
        channel = socket.socket(fileno=fds[0])
        with warnings.catch_warnings(action="ignore"):
            pid = os.fork()
        if pid == 0:
            _become_child([control, *channels.values()], *fds[1:])
            return channel
        channels[pid] = channel
        for fd in fds[1:]:
            os.close(fd)


def _report_exits(channels: dict[int, socket.socket], helpers: set[int]) -> None:
    """For each child that has ended, kill what it left behind, then tell the executor."""
    for pid, code in warden.reap().items():
        if channel := channels.pop(pid, None):
            warden.sweep(pid, helpers | set(channels))
            with channel, contextlib.suppress(OSError):
                channel.sendall(protocol.encode(Exited(code)))


def _become_child(inherited: list[socket.socket], stdout: int, stderr: int) -> None:
    os.setsid()
    warden.die_with_parent()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for connection in inherited:
        os.close(connection.detach())
    for source, target in ((stdout, 1), (stderr, 2)):
        os.dup2(source, target)
        os.close(source)


def file_offsets() -> dict[int, int]:
    """The position in each file that this process has open for reading, by descriptor.

    Forks share these, so a worker must put back what the one before it has moved.
    """
    offsets = {}
    for file in psutil.Process().open_files():
        with contextlib.suppress(OSError):
            if getattr(file, "mode", "r") == "r" and stat.S_ISREG(os.fstat(file.fd).st_mode):
                offsets[file.fd] = os.lseek(file.fd, 0, os.SEEK_CUR)
    return offsets


def rewind(offsets: dict[int, int]) -> None:
    for fd, offset in offsets.items():
        os.lseek(fd, offset, os.SEEK_SET)
