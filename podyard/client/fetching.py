"""Copying a job's files into a folder of this machine, and nowhere else.

Each file grows under a hidden name, and takes its own once it is whole and checked. Whatever an
earlier fetch left under either name is compared with the original by checksums, and not sent again.
"""

import asyncio
import contextlib
import errno
import fcntl
import hashlib
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from podyard.client.job_files import JobFile, JobFiles
from podyard.errors import PodyardError
from podyard_proto import limits
from podyard_proto.base import Value
from podyard_proto.parsing import InvalidInput
from podyard_shared import bus

#: Is told how many bytes are in place, and how many there are in all.
OnProgress = Callable[[int, int], None]


class Fetched(Value, frozen=True):
    """What a fetch has put in the folder `to`."""

    to: str
    files: tuple[JobFile, ...]
    #: How many bytes had to be sent.
    transferred: int
    #: A line for each file that the job made and that was not kept.
    left_out: tuple[str, ...]


async def fetch(source: JobFiles, path: str | None, to: Path, tell: OnProgress | None) -> Fetched:
    """Copy the file or folder `path`, or everything. What can be had is copied before an error."""
    chosen = source.under(path)
    copier = _Copier(source, to, sum(file.size for file in chosen), tell)
    running: set[asyncio.Task[None]] = set()
    try:
        for file in chosen:
            # A large file fills the window by itself.
            is_large = file.size > limits.CHUNK_BYTES
            await _wait_until_fewer(running, 1 if is_large else source.window)
            running.add(asyncio.create_task(copier.copy(file)))
            if is_large:
                await _wait_until_fewer(running, 1)
        await _wait_until_fewer(running, 1)
    finally:
        await bus.cancel(*running)
    if failures := source.missing + copier.failures:
        done = f"fetched {len(chosen) - len(copier.failures):,} files to {to}, but not all:"
        raise PodyardError("\n".join([done, *failures[:20]]), "incomplete")
    return Fetched(str(to), tuple(chosen), copier.transferred, tuple(source.left_out))


async def _wait_until_fewer(running: set[asyncio.Task[None]], than: int) -> None:
    while len(running) >= than:
        done, _ = await asyncio.wait(running, return_when="FIRST_COMPLETED")
        for task in done:
            task.result()
            running.discard(task)


class _Copier:
    def __init__(self, source: JobFiles, to: Path, total: int, tell: OnProgress | None) -> None:
        self._source, self._to, self._total, self._tell = source, to, total, tell
        self._done = self.transferred = 0
        #: A line for each file that could not be copied, though the others may be.
        self.failures: list[str] = []

    async def copy(self, file: JobFile) -> None:
        try:
            self._to.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InvalidInput(f"cannot make the folder {self._to}: {error.strerror}") from None
        *folders, name = file.path.split("/")
        try:
            with _folder(self._to, folders) as folder:
                if not await self._is_in_place(file, folder, name):
                    await self._download(file, folder, name)
        except PodyardError as error:
            if error.code not in ("not_found", "damaged"):
                raise
            self.failures.append(f"{file.path}: {error}")
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise PodyardError(f"{self._to} is full; make room, and fetch again") from None
            in_the_way = error.errno in (errno.ELOOP, errno.ENOTDIR)
            why = "a link or a file is in its way" if in_the_way else error.strerror or error
            self.failures.append(f"{file.path}: {why}")

    async def _is_in_place(self, file: JobFile, folder: int, name: str) -> bool:
        try:
            found = os.stat(name, dir_fd=folder, follow_symlinks=False)
        except FileNotFoundError:
            return False
        if not stat.S_ISREG(found.st_mode) or found.st_size != file.size:
            return False
        with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=folder), "rb") as local:
            sha256 = hashlib.sha256()
            same = await self._matching_start(file, local, sha256.update)
        if same == file.size and file.sha256 in ("", sha256.hexdigest()):
            return True
        self._advance(-same)
        return False

    async def _download(self, file: JobFile, folder: int, name: str) -> None:
        draft = f".podyard-{hashlib.sha256(name.encode()).hexdigest()[:16]}.partial"
        fd = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666, dir_fd=folder)
        with open(fd, "r+b") as local:
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise PodyardError(f"another fetch is writing to {self._to}", "conflict") from None
            sha256 = hashlib.sha256()
            start = await self._matching_start(file, local, sha256.update)
            local.truncate(local.seek(start))
            async with contextlib.aclosing(self._source.read(file.path, start)) as chunks:
                async for chunk in chunks:
                    local.write(chunk)
                    sha256.update(chunk)
                    self.transferred += len(chunk)
                    self._advance(len(chunk))
            if file.sha256 not in ("", sha256.hexdigest()):
                os.unlink(draft, dir_fd=folder)
                why = "its checksum is wrong: storage has damaged it, or the job has changed it"
                raise PodyardError(why, "damaged")
            local.flush()
            os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)

    async def _matching_start(
        self, file: JobFile, local: BinaryIO, take: Callable[[bytes], None]
    ) -> int:
        """How much of a local file's start is the same as the original. `take` gets those bytes."""
        same = 0
        while data := local.read(min(limits.SUMMED_BYTES, file.size - same)):
            if not await self._source.has(file.path, same, data):
                break
            take(data)
            same += len(data)
            self._advance(len(data))
        return same

    def _advance(self, size: int) -> None:
        self._done += size
        if self._tell:
            self._tell(self._done, self._total)


@contextlib.contextmanager
def _folder(top: Path, names: list[str]) -> Iterator[int]:
    """A descriptor of a folder under `top`, which is made if need be. No link is followed."""
    fd = os.open(top, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for name in names:
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, dir_fd=fd)
            outer, fd = fd, os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=fd)
            os.close(outer)
        yield fd
    finally:
        os.close(fd)
