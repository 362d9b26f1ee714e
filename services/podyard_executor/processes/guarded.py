"""Starting a job's processes, each tree of them under a warden."""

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
from podyard_executor.processes.output import Pipes
from podyard_proto.hosts import Exit

#: A process that outlasts SIGKILL by this long is stuck in the kernel, often in a driver.
UNKILLABLE_S = 30.0

_OWN = ("PODYARD_", "NATS_", "CREDENTIALS_DIRECTORY")
_FROM_OUTSIDE = {signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
_PF_EXITING = 0x4


@dataclass(frozen=True)
class Place:
    """Where, and with what environment, a job's processes start."""

    workdir: Path
    environment: Mapping[str, str]
    python: str = sys.executable


def job_environment(own: Mapping[str, str], added: Mapping[str, str]) -> dict[str, str]:
    """The executor's environment less its own settings, which hold credentials, plus the job's."""
    kept = {name: value for name, value in own.items() if not name.startswith(_OWN)}
    # A command's `python` is the one that has Podyard and JAX, unless the job sets its own PATH.
    kept["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), kept.get("PATH", os.defpath)])
    merged = kept | {"PYTHONUNBUFFERED": "1"} | dict(added)
    paths = str(Path(__file__).with_name("boot")), merged.get("PYTHONPATH")
    return merged | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def exit_by_code(code: int) -> Exit:
    """What an exit code alone says."""
    if code >= 0:
        return Exit("error" if code else "finished", f"exited with code {code}", time.time())
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    if -code in _FROM_OUTSIDE:
        return Exit("killed", f"was killed by {name}", time.time())
    return Exit("crashed", f"crashed with {name}", time.time())


def has_died(pid: int) -> bool:
    """True from before its sockets close, which is long before its parent can tell of it."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return sys.platform == "linux"
    return fields[0] in (b"Z", b"X") or bool(int(fields[6]) & _PF_EXITING)


async def socket_pair() -> tuple[asyncio.StreamReader, asyncio.StreamWriter, socket.socket]:
    ours, theirs = socket.socketpair()
    return *await asyncio.open_unix_connection(sock=ours, limit=2**24), theirs


class Guarded:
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
        cls, command: Sequence[str], place: Place, pipes: Pipes, fds: Sequence[int] = ()
    ) -> "Guarded":
        reader, writer, lifeline = await socket_pair()
        try:
            with lifeline, pipes as (stdout, stderr):
                process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-IS", warden.__file__, str(lifeline.fileno()), *command),
                    cwd=place.workdir,
                    env=place.environment,
                    stdin=asyncio.subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                    pass_fds=(lifeline.fileno(), *fds),
                    start_new_session=True,
                    **os_user.for_child(),
                )
            guarded = cls(process, reader, writer)
            guarded.pid = await guarded._number()
        except BaseException:
            writer.close()
            raise
        return guarded

    async def code(self) -> int:
        """Wait for the command itself to exit."""
        code = await self._number()
        return -signal.SIGKILL if code is None else code

    def terminate(self) -> None:
        if not self._writer.is_closing():
            self._writer.write(b"T")

    def kill(self) -> None:
        self._writer.close()

    async def gone(self) -> None:
        """Wait until nothing that the command started is left."""
        if await self._warden.wait() and self.pid:
            with contextlib.suppress(OSError):  # The warden itself was killed.
                os.killpg(self.pid, signal.SIGKILL)
        self._writer.close()

    async def _number(self) -> int | None:
        with contextlib.suppress(OSError, ValueError):
            return int(await self._reader.readline())
        return None
