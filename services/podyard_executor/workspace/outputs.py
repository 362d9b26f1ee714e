"""Copying to storage the files that a job has created or changed in its working folder.

Everything here blocks. No link is followed, and nothing but a regular file is read.
"""

import contextlib
import hashlib
import io
import os
import stat
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

import msgspec

from podyard_proto import limits, records
from podyard_proto.files import OutputFile, OutputList
from podyard_shared.storage import Location

_THREADS = 4
#: How many files that are left out get a line each.
_NAMED = 1000
#: Object stores allow 1,024 bytes for a key, which also holds the job's folder.
_PATH_BYTES = 700
#: A file that is changed twice within a tick of the kernel's clock has one time for both.
_TICK_NS = 20_000_000


class Stamp(NamedTuple):
    """What tells that a file has changed, without reading it."""

    size: int
    changed_ns: int
    inode: int
    kind: int


class OutputStore:
    """Mirrors the files of a working folder that are newer than itself to a folder in storage."""

    def __init__(self, workdir: Path, max_bytes: int) -> None:
        self._workdir, self._max_bytes = workdir, max_bytes
        self._shipped = dict(_scan(workdir))
        #: What storage holds, and the stamp of each file as it was copied, if that can be trusted.
        self._stored: dict[str, tuple[OutputFile, Stamp | None]] = {}
        self._list: OutputList | None = None
        self._abandoned = threading.Event()

    def abandon(self) -> None:
        """Make `update` stop soon and leave storage as it is. Any thread may call this."""
        self._abandoned.set()

    def update(self, folder: Location, rank: int, generation: int) -> OutputList | None:
        """Bring `folder` and its list up to date; `None` if the job has made no file so far.

        Raises `OSError` if the list cannot be written.
        """
        deadline = time.monotonic() + limits.KEEPING_S
        wanted, left_out = self._choose()
        if not (wanted or left_out or self._list):
            return None
        self._check(deadline)
        for path in self._stored.keys() - wanted.keys():
            # If a file has taken the name of one of its folders, that folder must go too.
            replaced = (str(parent) for parent in Path(path).parents if str(parent) in wanted)
            (folder / next(replaced, path)).remove()
            del self._stored[path]

        def copy(path: str) -> None:
            try:
                self._stored[path] = self._copy(path, folder / path, wanted[path].size, deadline)
            except OSError as error:
                older = ", and an older copy is kept" if path in self._stored else ""
                left_out.append(f"{path} ({error.strerror or error}{older})")

        stale = [path for path in wanted if self._stored.get(path, (None, None))[1] != wanted[path]]
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(copy, stale))
        self._check(float("inf"))
        if len(left_out) > _NAMED:
            left_out[_NAMED:] = [f"{len(left_out) - _NAMED:,} more"]
        files = tuple(self._stored[path][0] for path in sorted(self._stored))
        listed = OutputList(records.FORMAT, rank, generation, files, tuple(left_out))
        if listed != self._list:
            (folder.parent / f"{folder.name}.json").write(msgspec.json.encode(listed))
            self._list = listed
        return listed

    def _choose(self) -> tuple[dict[str, Stamp], list[str]]:
        """The files to keep, and a line for each other one.

        The top of the folder comes first, so that a tree of packages cannot crowd out a model.
        """
        new = [item for item in _scan(self._workdir) if self._shipped.get(item[0]) != item[1]]
        new.sort(key=lambda item: (item[0].count("/"), item[1].size, item[0]))
        wanted: dict[str, Stamp] = {}
        left_out, room = [], self._max_bytes
        for path, stamp in new:
            text = os.fsencode(path).decode(errors="backslashreplace")
            if text != path:
                why = "its name is not UTF-8"
            elif stamp.kind != stat.S_IFREG:
                kinds = {
                    stat.S_IFLNK: "a link",
                    stat.S_IFDIR: "unreadable, or among too many files",
                }
                why = kinds.get(stamp.kind, "not a regular file")
            elif len(path.encode()) > _PATH_BYTES:
                why = f"its path is over {_PATH_BYTES} bytes"
            elif len(wanted) >= limits.OUTPUT_FILES:
                why = f"over the limit of {limits.OUTPUT_FILES:,} files"
            elif stamp.size > room:
                why = f"{stamp.size:,} bytes, over `max_output_gb`"
            else:
                wanted[path], room = stamp, room - stamp.size
                continue
            left_out.append(f"{text[:_PATH_BYTES]} ({why})")
        return wanted, left_out

    def _copy(
        self, path: str, target: Location, size: int, deadline: float
    ) -> tuple[OutputFile, Stamp | None]:
        """Copy the first `size` bytes, since a worker may still be adding to the file."""
        self._check(deadline)
        fd = os.open(self._workdir / path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        with open(fd, "rb") as file:
            stamp = _stamp(os.fstat(fd))
            if stamp.kind != stat.S_IFREG:
                raise OSError("not a regular file")
            is_settled = stamp.size == size and abs(time.time_ns() - stamp.changed_ns) > _TICK_NS
            reader = _HashingReader(file, min(size, stamp.size), lambda: self._check(deadline))
            target.upload(cast(BinaryIO, reader))
        copied = OutputFile(path, reader.size, reader.sha256.hexdigest())
        return copied, stamp if is_settled else None

    def _check(self, deadline: float) -> None:
        if self._abandoned.is_set():
            raise OSError("the job has left the host")
        if time.monotonic() > deadline:
            raise OSError("the time for copying ran out")


class _HashingReader(io.RawIOBase):
    """The start of a file, with the size and checksum of exactly what has been read."""

    def __init__(self, file: BinaryIO, most: int, check: Callable[[], None]) -> None:
        self._file, self._most, self._check = file, most, check
        self.size, self.sha256 = 0, hashlib.sha256()

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        self._check()
        left = self._most - self.size
        data = self._file.read(left if size < 0 else min(size, left))
        self.size += len(data)
        self.sha256.update(data)
        return data


def _scan(workdir: Path) -> Iterator[tuple[str, Stamp]]:
    """Everything in the folder but folders that can be read, and Python's caches."""
    folders, entries = [""], 0
    for folder in folders:  # It grows as it is read, so the top of the tree comes first.
        try:
            if entries > limits.BUNDLE_FILES + 10 * limits.OUTPUT_FILES:
                raise OSError
            with os.scandir(workdir / folder) as found:
                for entry in found:
                    entries += 1
                    if entry.is_dir(follow_symlinks=False):
                        if entry.name != "__pycache__":
                            folders.append(f"{folder}{entry.name}/")
                    else:
                        with contextlib.suppress(FileNotFoundError):
                            yield folder + entry.name, _stamp(entry.stat(follow_symlinks=False))
        except FileNotFoundError:
            continue
        except OSError:
            yield folder or "./", Stamp(0, 0, 0, stat.S_IFDIR)


def _stamp(status: os.stat_result) -> Stamp:
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ino, stat.S_IFMT(status.st_mode))
