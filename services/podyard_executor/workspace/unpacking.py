"""Unpacking a job's bundle. Anybody may have made the archive, so nothing in it is trusted."""

import gzip
import os
import tarfile
import time
import zlib
from pathlib import Path, PurePosixPath
from typing import IO

from podyard_proto import limits
from podyard_proto.parsing import InvalidInput


def unpack(source: IO[bytes], folder: Path) -> None:
    """Writes the archive's plain files into `folder`. Raises `InvalidInput` for anything else."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tarfile.open(fileobj=source, mode="r:gz") as archive:
            # `extractall` takes a filter only from Python 3.11.4 on, and Debian 12 has 3.11.2.
            archive.extraction_filter = lambda member, _: member
            checked = map(_BundleFilter(folder), archive)
            archive.extractall(folder, members=filter(None, checked))
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, NotADirectoryError) as error:
        raise InvalidInput(f"the bundle is damaged: {error}") from None


class _BundleFilter:
    """Checks the members of one archive, and gives for each the plain file to make of it.

    It is stricter than tarfile's `data` filter, which would accept links, make absolute names
    relative, overwrite a file with a later one of the same name, and unpack any amount.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._members = self._bytes = 0

    def __call__(self, member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        name, shown = PurePosixPath(member.name), repr(member.name[:200])
        self._members += 1
        self._bytes += member.size
        if name.is_absolute() or ".." in name.parts:
            raise InvalidInput(f"{shown} points outside the bundle")
        if self._members > limits.BUNDLE_FILES or self._bytes > limits.BUNDLE_UNPACKED_BYTES:
            megabytes = limits.BUNDLE_UNPACKED_BYTES / limits.MIB
            most = f"{limits.BUNDLE_FILES:,} files or {megabytes:g} MiB"
            raise InvalidInput(f"the bundle unpacks to more than {most}")
        if member.isdir():
            return None  # A folder is made when a file needs it.
        if not member.isreg():
            raise InvalidInput(f"{shown} in the bundle is not a plain file")
        if (self._folder / name).exists():
            raise InvalidInput(f"the bundle is damaged: it holds {shown} twice")
        member.mode = 0o755 if member.mode & 0o100 else 0o644
        member.uid, member.gid, member.uname, member.gname = os.getuid(), os.getgid(), "", ""
        member.mtime = time.time()  # Bundles record no times.
        return member
