"""The host's cache of unpacked bundles."""

import asyncio
import contextlib
import hashlib
import io
import os
import tempfile
import time
from pathlib import Path
from typing import IO, cast

import msgspec
from nats.aio.client import Client

from podyard_executor.workspace.eviction import evict
from podyard_executor.workspace.unpacking import unpack
from podyard_proto import limits, subjects
from podyard_proto.bundle_reads import BundleChunk, ReadBundle
from podyard_proto.parsing import InvalidInput
from podyard_proto.replies import Refused
from podyard_shared import bus
from podyard_shared.bus.bundle_store import object_name

CACHE_BYTES = 2048 * limits.MIB
CACHE_BUNDLES = 64
#: A bundle that was asked for this recently may be being copied, and is never dropped.
IN_USE_S = 300.0
#: How long to wait for one chunk, which may be queued behind those of a whole pod.
CHUNK_TIMEOUT_S = 15.0
_REFUSED_PAUSE_S = 0.5


async def fetch(client: Client, host: str, cache_dir: Path, user: str, digest: str) -> Path:
    """The folder that holds the bundle's files. Copy it; it is shared, and will be dropped.

    Raises `InvalidInput` if the bundle is missing or bad, and one of `BUS_ERRORS` if asking again
    may help.
    """
    name = object_name(user, digest)
    folder = cache_dir / name.replace("/", "-")
    with contextlib.suppress(FileNotFoundError):
        os.utime(folder)
        return folder

    cache_dir.mkdir(parents=True, exist_ok=True, mode=0o700)
    with tempfile.TemporaryFile(dir=cache_dir) as archive:
        await _download(client, host, ReadBundle(user, digest), archive)
        await asyncio.to_thread(_install, archive, digest, folder)
    return folder


async def _download(client: Client, host: str, request: ReadBundle, archive: IO[bytes]) -> None:
    while True:
        reply = await client.request(subjects.bundle(host), bus.encode(request), CHUNK_TIMEOUT_S)
        chunk = msgspec.json.decode(reply.data, type=BundleChunk | Refused)
        if isinstance(chunk, Refused):
            if chunk.code != "conflict":
                raise InvalidInput(chunk.message)
            # A leader that has been replaced answers until it finds out, and knows no newer job.
            # If the job has really left this host, the next order says so and ends this wait.
            await asyncio.sleep(_REFUSED_PAUSE_S)
            continue
        archive.write(chunk.data)
        if archive.tell() >= min(chunk.size, limits.BUNDLE_BYTES):
            return
        request = msgspec.structs.replace(request, cursor=chunk.cursor)


def _install(archive: IO[bytes], digest: str, folder: Path) -> None:
    """Check the archive against its digest, and unpack it into the cache in one step."""
    archive.seek(0)
    if hashlib.file_digest(cast(io.BufferedIOBase, archive), "sha256").hexdigest() != digest:
        raise _damaged(digest)
    archive.seek(0)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        unpack(archive, Path(scratch, "files"))
        try:
            Path(scratch, "files").rename(folder)
        except OSError:
            if not folder.is_dir():  # Otherwise another job fetched it meanwhile.
                raise
    _trim(folder.parent)


def _trim(cache_dir: Path) -> None:
    """Evict the least recently used bundles that are over the cache's limits."""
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
                evict(folder)


def _damaged(digest: str) -> InvalidInput:
    return InvalidInput(f"the stored bundle {digest[:12]} is damaged: its digest does not match")
