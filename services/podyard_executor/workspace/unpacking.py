"""Unpacking a job's bundle, which anybody may have made."""

import gzip
import shutil
import tarfile
import zlib
from pathlib import Path, PurePosixPath
from typing import IO

from podyard_proto import limits
from podyard_proto.parsing import InvalidInput


def unpack(source: IO[bytes], folder: Path) -> None:
    """Anybody may have made the archive, so only plain files inside `folder` are written."""
    total = 0
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tarfile.open(fileobj=source, mode="r:gz") as archive:
            for count, member in enumerate(archive, 1):
                name = PurePosixPath(member.name)
                total += member.size
                if name.is_absolute() or ".." in name.parts:
                    raise InvalidInput(f"{member.name[:200]!r} points outside the bundle")
                if count > limits.BUNDLE_FILES or total > limits.BUNDLE_UNPACKED_BYTES:
                    megabytes = limits.BUNDLE_UNPACKED_BYTES / limits.MIB
                    most = f"{limits.BUNDLE_FILES:,} files or {megabytes:g} MiB"
                    raise InvalidInput(f"the bundle unpacks to more than {most}")
                if member.isdir():
                    continue
                if not member.isreg() or not (content := archive.extractfile(member)):
                    raise InvalidInput(f"{member.name[:200]!r} in the bundle is not a plain file")
                target = folder / name
                target.parent.mkdir(parents=True, exist_ok=True)
                with target.open("xb") as file:
                    shutil.copyfileobj(content, file)
                target.chmod(0o755 if member.mode & 0o100 else 0o644)
    except (
        tarfile.TarError,
        gzip.BadGzipFile,
        zlib.error,
        EOFError,
        FileExistsError,
        NotADirectoryError,
    ) as error:
        raise InvalidInput(f"the bundle is damaged: {error}") from None
