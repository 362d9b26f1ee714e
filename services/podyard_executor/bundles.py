"""The host's cache of unpacked bundles."""

import asyncio
import contextlib
import hashlib
import io
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import IO, cast

from nats.aio.client import Client
from nats.js.errors import DigestMismatchError, ObjectNotFoundError

from podyard_proto import limits, subjects
from podyard_proto.parsing import InvalidInput
from podyard_shared import bundles

CACHE_BYTES = 2048 * limits.MIB
CACHE_BUNDLES = 64
#: A bundle that was asked for this recently may be being copied, and is never dropped.
IN_USE_S = 300.0
DOWNLOAD_TIMEOUT_S = 120.0


async def fetch(client: Client, cache_dir: Path, user: str, digest: str) -> Path:
    """The folder that holds the bundle's files. Copy it; it is shared, and will be dropped.

    Raises `InvalidInput` if the bundle is missing or bad, and one of `BUS_ERRORS` if asking again
    may help.
    """
    name = bundles.object_name(user, digest)
    folder = cache_dir / name.replace("/", "-")
    with contextlib.suppress(FileNotFoundError):
        os.utime(folder)
        return folder

    cache_dir.mkdir(parents=True, exist_ok=True, mode=0o700)
    with tempfile.TemporaryFile(dir=cache_dir) as archive:
        try:
            async with asyncio.timeout(DOWNLOAD_TIMEOUT_S):
                store = await client.jetstream().object_store(subjects.BUNDLE_BUCKET)
                await store.get(name, writeinto=cast(io.BufferedIOBase, archive))
        except ObjectNotFoundError:
            raise InvalidInput(
                f"the bundle {digest[:12]} is not in the cluster's store; submit the job again"
            ) from None
        except DigestMismatchError:
            raise _damaged(digest) from None
        await asyncio.to_thread(_install, archive, digest, folder)
    return folder


def _install(archive: IO[bytes], digest: str, folder: Path) -> None:
    archive.seek(0)
    if hashlib.file_digest(cast(io.BufferedIOBase, archive), "sha256").hexdigest() != digest:
        raise _damaged(digest)
    archive.seek(0)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        bundles.unpack(archive, Path(scratch, "files"))
        try:
            Path(scratch, "files").rename(folder)
        except OSError:
            if not folder.is_dir():  # Otherwise another job fetched it meanwhile.
                raise
    _trim(folder.parent)


def _trim(cache_dir: Path) -> None:
    """Drop the least recently used."""
    entries = []
    for folder in cache_dir.iterdir():
        with contextlib.suppress(FileNotFoundError):
            size = sum(file.stat().st_size for file in folder.rglob("*"))
            entries.append((folder.stat().st_mtime, size, folder))
    total = 0
    for count, (_, size, folder) in enumerate(sorted(entries, reverse=True), 1):
        total += size
        with contextlib.suppress(FileNotFoundError):
            idle = time.time() - folder.stat().st_mtime > IN_USE_S
            if idle and (total > CACHE_BYTES or count > CACHE_BUNDLES):
                # Renamed first, so that half a bundle is never found under its name.
                shutil.rmtree(folder.rename(cache_dir / f"dropped-{time.time_ns()}"))


def _damaged(digest: str) -> InvalidInput:
    return InvalidInput(f"the stored bundle {digest[:12]} is damaged: its digest does not match")
