"""Running a user's command beside a worker, and holding its output until the user has it."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence

from podyard_executor.processes.process_tree import ProcessSetup, ProcessTree
from podyard_proto import limits
from podyard_proto.debug_verbs import ExecOutput, ReadExec
from podyard_proto.parsing import InvalidInput
from podyard_shared.masking import StreamMasker

#: A command whose user has not asked about it for this long is killed, and then forgotten.
LEASE_S = 60.0
#: A stream is not read further while this much of it waits, so the command waits for its user.
_HELD_BYTES = 256 * limits.KIB
#: How long a request waits for something to answer with.
_NEWS_S = 0.05
_POLL_S = 0.05
_CANNOT_START = 126


class _Stream:
    """One pipe of the command. Pass `fd` to it, then close that."""

    def __init__(self, masker: StreamMasker, news: asyncio.Event) -> None:
        self._source, self.fd = os.pipe()
        self._masker, self._news = masker, news
        self._loop = asyncio.get_running_loop()
        #: The bytes that the user is not known to have, and how many came before them.
        self._held, self._start = b"", 0
        self.is_closed = False
        self._loop.add_reader(self._source, self._read)

    def after(self, received: int) -> bytes:
        if not self._start <= received <= self._start + len(self._held):
            raise InvalidInput(f"the command's output is not held from byte {received}")
        self._held, self._start = self._held[received - self._start :], received
        if len(self._held) < _HELD_BYTES and not self.is_closed:
            self._loop.add_reader(self._source, self._read)
        return self._held

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._loop.remove_reader(self._source)
            os.close(self._source)

    def _read(self) -> None:
        data = os.read(self._source, 65536)
        self._held += self._masker.mask(data)
        self._news.set()
        if not data:
            self.close()
        elif len(self._held) >= _HELD_BYTES:
            self._loop.remove_reader(self._source)


class RunningCommand:
    """One command, from its start until its user has stopped asking about it."""

    def __init__(
        self,
        words: Sequence[str],
        setup: ProcessSetup,
        new_masker: Callable[[], StreamMasker],
        why_end: Callable[[], str],
    ) -> None:
        """The command is killed as soon as `why_end` gives a reason."""
        self._why_end, self._news = why_end, asyncio.Event()
        self._streams = [_Stream(new_masker(), self._news) for _ in range(2)]
        self._asked_at = time.monotonic()
        self._reason = ""
        self.exit_code: int | None = None
        #: Done once the command may be forgotten.
        self.task = asyncio.create_task(self._live(words, setup))

    async def read(self, request: ReadExec) -> ExecOutput:
        self._asked_at = time.monotonic()
        if request.kill and self.exit_code is None:
            self._reason = "its user interrupted it"
        if (output := self._output(request)) == ExecOutput():
            self._news.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), _NEWS_S)
            output = self._output(request)
        return output

    def _output(self, request: ReadExec) -> ExecOutput:
        stdout, stderr = self._streams
        data = stdout.after(request.stdout), stderr.after(request.stderr)
        if self.exit_code is not None and stdout.is_closed and stderr.is_closed:
            return ExecOutput(*data, self.exit_code, self._reason)
        return ExecOutput(*data)

    @property
    def _is_abandoned(self) -> bool:
        return time.monotonic() - self._asked_at > LEASE_S

    async def _live(self, words: Sequence[str], setup: ProcessSetup) -> None:
        try:
            try:
                code = await self._run(await ProcessTree.start(words, setup, self._ends()))
            except OSError as error:
                code, self._reason = _CANNOT_START, f"it cannot be started: {error.strerror}"
            self.exit_code = code if code >= 0 else 128 - code
            self._news.set()
            while not self._is_abandoned:
                await asyncio.sleep(1)
        finally:
            for stream in self._streams:
                stream.close()

    async def _run(self, process: ProcessTree) -> int:
        exiting = asyncio.create_task(process.exit_code())
        try:
            while not (await asyncio.wait([exiting], timeout=_POLL_S))[0]:
                self._reason = self._reason or self._why_end()
                if self._reason or self._is_abandoned:
                    return -signal.SIGKILL
            return exiting.result()
        finally:
            exiting.cancel()
            process.kill()
            await process.wait_until_gone()

    @contextlib.contextmanager
    def _ends(self) -> Iterator[tuple[int, int]]:
        try:
            yield self._streams[0].fd, self._streams[1].fd
        finally:
            for stream in self._streams:
                os.close(stream.fd)
