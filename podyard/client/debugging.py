"""Looking inside a running job: its stacks, a profile, and a command beside a worker."""

import asyncio
import contextlib
import os
import secrets
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from podyard.client.submitting import Submitter
from podyard.errors import PodyardError
from podyard_proto import debug_verbs, limits
from podyard_proto.base import Value
from podyard_proto.files import Tickets
from podyard_proto.parsing import InvalidInput, format_duration, parse, parse_duration

#: Is given each piece of a command's output, and the stream that it came on.
OnOutput = Callable[[bytes, Literal["stdout", "stderr"]], None]

_POLL_S = 0.2
_KILL_S = 2.0
_MOST_OUTPUT_BYTES = 64 * limits.MIB


class FetchedProfile(Value, frozen=True):
    """A profile that has been put in the folder `to`."""

    to: str
    #: Inside that folder.
    files: tuple[str, ...]
    #: The steps that each rank recorded, or why it could not.
    ranks: tuple[debug_verbs.RankProfile, ...]


class ExecResult(Value, frozen=True):
    """How a command ended, and what it printed unless that went to `on_output`."""

    exit_code: int
    stdout: str
    stderr: str
    rank: int
    host: str
    #: Why Podyard killed it, if it did.
    reason: str = ""


class Looker(Submitter):
    """The methods that look inside a job. None of them stops or restarts a worker."""

    async def stacks(self, job: str) -> debug_verbs.StackGroups:
        """What each thread of each rank is doing, grouped where they are alike."""
        request = debug_verbs.Stacks(await self.resolve(job))
        return await self.request("stacks", request, debug_verbs.StackGroups)

    async def profile(
        self,
        job: str,
        steps: int = 3,
        to: str | os.PathLike[str] | None = None,
        *,
        rank: int | None = None,
        timeout: float | str = "15m",
    ) -> FetchedProfile:
        """Record JAX's trace of the next steps, on every rank or one, and copy it into a folder."""
        from podyard.client.fetching import fetch
        from podyard.client.job_files import JobFiles

        job_id, patience = await self.resolve(job), parse_duration(timeout)
        # Viewers list a folder's profiles by name, so the name begins with the time.
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
        fields = {"job_id": job_id, "request_id": name, "steps": steps, "rank": rank}
        request = parse(debug_verbs.Profile, {"type": "Profile", **fields})
        folder = Path(f"{job_id}-profile" if to is None else to).expanduser().absolute()
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InvalidInput(f"cannot make the folder {folder}: {error.strerror}") from None
        deadline = time.monotonic() + patience
        state = debug_verbs.Profiled(())

        async def tickets() -> Tickets:
            nonlocal state
            while True:
                asked = replace(request, hosts=tuple(one.host for one in state.ranks))
                state = await self.request("profile", asked, debug_verbs.Profiled)
                if state.tickets:
                    return state.tickets
                if time.monotonic() > deadline:
                    waited = format_duration(patience)
                    raise TimeoutError(f"{job_id} did not take {steps} more steps in {waited}")
                await asyncio.sleep(_POLL_S)

        source = await JobFiles.of_folders(self, tickets)
        if not source.files:
            why = (f"rank {one.rank}: {one.error or 'it has no trace'}" for one in state.ranks[:20])
            raise PodyardError("\n".join([f"{job_id} could not be profiled:", *why]), "conflict")
        await fetch(source, None, folder, None)
        ranks = tuple(replace(one, folder="") for one in state.ranks)
        return FetchedProfile(str(folder), tuple(source.files), ranks)

    async def exec(
        self, job: str, command: Sequence[str], *, rank: int = 0, on_output: OnOutput | None = None
    ) -> ExecResult:
        """Run a command in the folder and environment of a worker. Cancelling this kills it."""
        if isinstance(command, str) or not command:
            raise InvalidInput('the command must be a list of words, such as ["ls", "-l"]')
        job_id, name = await self.resolve(job), secrets.token_hex(16)
        fields = {"job_id": job_id, "request_id": name, "command": list(command), "rank": rank}
        start = parse(debug_verbs.Exec, {"type": "Exec", **fields})
        host = (await self.request("exec", start, debug_verbs.ExecStarted)).host
        kept = {"stdout": bytearray(), "stderr": bytearray()}

        def keep(data: bytes, stream: str) -> None:
            kept[stream] += data
            if len(kept[stream]) > _MOST_OUTPUT_BYTES:
                raise PodyardError("the command printed over 64 MiB, too much to return", "limit")

        read, tell = debug_verbs.ReadExec(job_id, name, host), on_output or keep
        try:
            while True:
                output = await self.request("exec-output", read, debug_verbs.ExecOutput)
                if output.stdout:
                    tell(output.stdout, "stdout")
                if output.stderr:
                    tell(output.stderr, "stderr")
                if output.exit_code is not None:
                    break
                stdout, stderr = read.stdout + len(output.stdout), read.stderr + len(output.stderr)
                read = replace(read, stdout=stdout, stderr=stderr)
                if not (output.stdout or output.stderr):
                    await asyncio.sleep(_POLL_S / 2)
        except BaseException:
            with contextlib.suppress(PodyardError, InvalidInput):
                kill = replace(read, kill=True)
                await self.request("exec-output", kill, debug_verbs.ExecOutput, _KILL_S)
            raise
        out, err = (data.decode(errors="replace") for data in kept.values())
        return ExecResult(output.exit_code, out, err, rank, host, output.reason)
