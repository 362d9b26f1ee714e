"""Runs one command, and leaves nothing of it behind.

    warden.py LIFELINE COMMAND...

LIFELINE is a socket to the executor. The warden writes the command's pid to it, and later its
exit code; a byte from the executor asks for SIGTERM. When the command exits, or the socket closes,
as it does however the executor ends, the warden kills every descendant, those that left their
session too, and only then exits itself.

The warden is two processes, a guard and its child, so that either may be killed: the other then
kills every descendant.

It runs under `python -IS`, so that it starts in milliseconds; hence the standard library only.
"""

import contextlib
import ctypes
import os
import select
import signal
import sys
import time

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent dies, so that none can escape."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def watch_children() -> int:
    """A descriptor that becomes readable whenever a child ends."""
    readable, writable = os.pipe()
    os.set_blocking(writable, False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    return readable


def reap() -> dict[int, int]:
    """The exit codes of the children that have ended, by pid."""
    codes = {}
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return codes


def children() -> set[int]:
    """The pids of this process's children."""
    found, me = set(), os.getpid()
    with contextlib.suppress(OSError):
        for name in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
                if int(file.read().rpartition(b")")[2].split()[1]) == me:
                    found.add(int(name))
    return found


def sweep(group: int, spare: set[int]) -> None:
    """Kill a process group, and then every child that is not in `spare`.

    A killed child's own children are adopted, so this repeats until none is left.
    """
    _signal_group(group, signal.SIGKILL)
    while strays := children() - spare:
        for pid in strays:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, os.WNOHANG)
        time.sleep(0.002)


def _become(command: list[str]) -> None:
    """Turn the forked process into the command."""
    os.setsid()
    die_with_parent()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)  # Python ignores these, and that is inherited.
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"cannot run {command[0]!r}: {error.strerror}", file=sys.stderr, flush=True)
        os._exit(127)


def main(lifeline: int, command: list[str]) -> None:
    os.set_inheritable(lifeline, False)
    # A service manager signals every process; it is for the executor to end the job.
    signal.signal(signal.SIGTERM, lambda *_: None)
    guard_gone, held_by_guard = os.pipe()
    adopt_orphans()
    if (child := os.fork()) == 0:
        os.close(held_by_guard)
        os.setpgid(0, 0)  # One signal to a group must not reach both.
        # The kernel sends this to a stopped process whose guard dies, and then wakes it.
        signal.signal(signal.SIGHUP, lambda *_: None)
        _run(lifeline, guard_gone, command)
        os._exit(0)
    if os.waitpid(child, 0)[1]:
        sweep(child, set())


def _run(lifeline: int, guard_gone: int, command: list[str]) -> None:
    """Start the command, watch it, and kill what is left of it."""
    adopt_orphans()
    ended = watch_children()
    started, closed_by_exec = os.pipe()
    if (pid := os.fork()) == 0:
        _become(command)
    os.close(closed_by_exec)
    # Wait for the exec. Until then the child has no process group, and has our handler of SIGTERM,
    # so that signal would be lost.
    os.read(started, 1)
    try:
        os.write(lifeline, b"%d\n" % pid)
        _watch(pid, lifeline, ended, guard_gone)
    except OSError:
        pass  # The executor is gone.
    finally:
        sweep(pid, set())


def _watch(pid: int, lifeline: int, ended: int, guard_gone: int) -> None:
    """Pass on requests for SIGTERM and the exit code. Returns when it is time to kill the rest."""
    running, asked = True, False
    # A shell dies of SIGTERM at once; the program under it still gets its grace.
    while running or (asked and _signal_group(pid, 0)):
        ready = select.select([lifeline, ended, guard_gone], [], [], None if running else 0.05)[0]
        if guard_gone in ready:
            return
        if lifeline in ready:
            if not os.read(lifeline, 1):
                return
            asked = _signal_group(pid, signal.SIGTERM)
        if ended in ready:
            os.read(ended, 4096)
            if (code := reap().get(pid)) is not None:
                os.write(lifeline, b"%d\n" % code)
                running = False


def _signal_group(group: int, number: int) -> bool:
    try:
        os.killpg(group, number)
    except OSError:
        return False
    return True


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
