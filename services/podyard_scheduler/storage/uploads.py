"""Bundles on their way into the object store.

Chunks gather in a nameless file, so nothing is left of an upload that is given up. If the
scheduler restarts, its next answer sends the client back to the start.
"""

import asyncio
import hashlib
import io
import tempfile
import time
from collections.abc import Callable
from typing import cast

from nats.aio.client import Client
from nats.js.api import ObjectMeta, ObjectMetaOptions
from nats.js.errors import ObjectNotFoundError

from podyard_proto import limits, subjects
from podyard_proto.parsing import InvalidInput
from podyard_proto.replies import Refused
from podyard_proto.storage_verbs import Upload, Uploaded
from podyard_shared.bus.bundle_store import object_name

MAX_UPLOADS = 32
MAX_UPLOADS_PER_USER = 8
IDLE_S = 60.0


class _Partial:
    """A bundle of which some chunks have arrived."""

    def __init__(self, user: str) -> None:
        self.user = user
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self.hash = hashlib.sha256()
        self.received = 0
        self.touched = time.monotonic()
        self.storing: asyncio.Task[None] | None = None


class Uploads:
    """The uploads under way. Each answer tells the client how many bytes have arrived."""

    def __init__(self, wanted: Callable[[str], None]) -> None:
        """`wanted` is told of each stored bundle that a client is about to rely on."""
        self._wanted = wanted
        self._partial: dict[str, _Partial] = {}

    async def receive(self, client: Client, user: str, chunk: Upload) -> Uploaded | Refused:
        self._drop_idle()
        name = object_name(user, chunk.digest)
        if name not in self._partial:
            if await is_stored(client, name):
                self._wanted(name)
                return Uploaded(chunk.size)
            if chunk.offset or not chunk.data:
                return Uploaded(0)
        if name not in self._partial:  # Asked again, since another request may have come between.
            own = sum(upload.user == user for upload in self._partial.values())
            if len(self._partial) >= MAX_UPLOADS or own >= MAX_UPLOADS_PER_USER:
                return Refused("unavailable", "too many bundles are being uploaded; try again")
            self._partial[name] = _Partial(user)

        upload = self._partial[name]
        upload.touched = time.monotonic()
        if chunk.offset == upload.received and not upload.storing:
            upload.file.write(chunk.data)
            upload.hash.update(chunk.data)
            upload.received += len(chunk.data)
        if upload.received < chunk.size:
            return Uploaded(upload.received)

        if not upload.storing:
            if upload.received > chunk.size or upload.hash.hexdigest() != chunk.digest:
                self._partial.pop(name).file.close()
                raise InvalidInput("the bundle's bytes do not match its size and digest")
            upload.storing = asyncio.create_task(self._store(client, name))
        # A large bundle may outlast this request; the client's next one then waits for it too.
        await asyncio.shield(upload.storing)
        return Uploaded(chunk.size)

    async def _store(self, client: Client, name: str) -> None:
        file = self._partial[name].file
        try:
            file.seek(0)
            store = await client.jetstream().object_store(subjects.BUNDLE_BUCKET)
            meta = ObjectMeta(options=ObjectMetaOptions(max_chunk_size=limits.CHUNK_BYTES))
            await store.put(name, cast(io.BufferedIOBase, file), meta)
        finally:
            self._partial.pop(name).file.close()

    def _drop_idle(self) -> None:
        for name, upload in list(self._partial.items()):
            if not upload.storing and time.monotonic() - upload.touched > IDLE_S:
                self._partial.pop(name).file.close()


async def is_stored(client: Client, name: str) -> bool:
    store = await client.jetstream().object_store(subjects.BUNDLE_BUCKET)
    try:
        await store.get_info(name)
    except ObjectNotFoundError:
        return False
    return True
