"""Starting a command under a warden, and learning how it ended."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from podyard_executor.processes import os_user, warden
from podyard_proto.hosts import Exit
from podyard_proto.limits import CHILD_MESSAGE_BYTES

#: A process that outlasts SIGKILL by this long is stuck in the kernel, often in a driver.
UNKILLABLE_S = 30.0

# Prefixes of the environment variables that a job must not inherit.
_EXECUTOR_VARIABLES = ("PODYARD_", "NATS_", "CREDENTIALS_DIRECTORY")
# Signals that somebody sends. A process brings any other on itself, and has then crashed.
_FROM_OUTSIDE = {signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
# Linux's flag, in /proc/PID/stat, for a process that has begun to exit.
_PF_EXITING = 0x4


@dataclass(frozen=True)
class ProcessSetup:
    """Where, and with what environment, a job's processes start."""

    workdir: Path
    environment: Mapping[str, str]
    python: str = sys.executable


def job_environment(own: Mapping[str, str], added: Mapping[str, str]) -> dict[str, str]:
    """The executor's environment less its own settings, which hold credentials, plus the job's."""
    kept = {name: value for name, value in own.items() if not name.startswith(_EXECUTOR_VARIABLES)}
    # A command's `python` is the one that has Podyard and JAX, unless the job sets its own PATH.
    kept["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), kept.get("PATH", os.defpath)])
    merged = kept | {"PYTHONUNBUFFERED": "1"} | dict(added)
    paths = str(Path(__file__).with_name("boot")), merged.get("PYTHONPATH")
    return merged | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def exit_by_code(code: int) -> Exit:
    """Classify an exit by its code alone. A negative code is a signal's number."""
    if code >= 0:
        return Exit("error" if code else "finished", f"exited with code {code}", time.time())
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    if -code in _FROM_OUTSIDE:
        return Exit("killed", f"was killed by {name}", time.time())
    return Exit("crashed", f"crashed with {name}", time.time())


def has_died(pid: int) -> bool:
    """Whether a process is dead or exiting.

    This is true before its sockets close, and so before any peer can notice. Its parent reports the
    exit much later.
    """
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return sys.platform == "linux"
    return fields[0] in (b"Z", b"X") or bool(int(fields[6]) & _PF_EXITING)


async def socket_pair() -> tuple[asyncio.StreamReader, asyncio.StreamWriter, socket.socket]:
    """A connection to a child process: our end as streams, and the child's end as a socket."""
    ours, theirs = socket.socketpair()
    return *await asyncio.open_unix_connection(sock=ours, limit=CHILD_MESSAGE_BYTES), theirs


class ProcessTree:
    """A command and every process that it starts, under a warden that ends them together."""

    def __init__(
        self,
        process: asyncio.subprocess.Process,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._warden, self._reader, self._writer = process, reader, writer
        self.pid: int | None = None

    @classmethod
    async def start(
        cls,
        command: Sequence[str],
        setup: ProcessSetup,
        pipes: contextlib.AbstractContextManager[tuple[int, int]],
        fds: Sequence[int] = (),
    ) -> "ProcessTree":
        """Start `command`. It prints to the two ends that `pipes` gives, and inherits `fds`."""
        reader, writer, lifeline = await socket_pair()
        try:
            with lifeline, pipes as (stdout, stderr):
                process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-IS", warden.__file__, str(lifeline.fileno()), *command),
                    cwd=setup.workdir,
                    env=setup.environment,
                    stdin=asyncio.subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                    pass_fds=(lifeline.fileno(), *fds),
                    start_new_session=True,
                    **os_user.for_child(),
                )
            tree = cls(process, reader, writer)
            tree.pid = await tree._read_number()
        except BaseException:
            writer.close()
            raise
        return tree

    @property
    def warden_pid(self) -> int | None:
        """The pid from which the whole tree descends, until that process has ended."""
        return self._warden.pid if self._warden.returncode is None else None

    async def exit_code(self) -> int:
        """Wait for the command itself to exit."""
        code = await self._read_number()
        return -signal.SIGKILL if code is None else code

    def terminate(self) -> None:
        """Send SIGTERM to the command's process group."""
        if not self._writer.is_closing():
            self._writer.write(b"T")

    def kill(self) -> None:
        """Kill the whole tree, which the warden does when its socket closes."""
        self._writer.close()

    async def wait_until_gone(self) -> None:
        """Wait until nothing that the command started is left."""
        if await self._warden.wait() and self.pid:
            with contextlib.suppress(OSError):  # Both wardens may have been killed.
                os.killpg(self.pid, signal.SIGKILL)
        self._writer.close()

    async def _read_number(self) -> int | None:
        """The warden's next line: the pid, then the exit code. `None` if the warden is gone."""
        with contextlib.suppress(OSError, ValueError):
            return int(await self._reader.readline())
        return None
