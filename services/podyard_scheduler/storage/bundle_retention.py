"""Dropping the bundles that no job needs any more."""

import time
from collections.abc import Callable, Iterable
from datetime import datetime

import msgspec
from nats.aio.client import Client

from podyard_proto.subjects import BUNDLE_STREAM
from podyard_shared.bus import streams
from podyard_shared.bus.bundle_store import CHUNKS, META
from podyard_shared.settings.cluster import ClusterSettings
from podyard_shared.settings.retention import in_bytes

#: A client that was told "it is stored" has this long to submit its jobs.
GRACE_S = 600.0


class _Meta(msgspec.Struct):
    """The fields that are needed of the object store's description of a bundle."""

    name: str
    nuid: str
    mtime: datetime
    size: int = 0


class BundleRetention:
    """Drops stored bundles that no live job needs, by age and then least recently used first."""

    def __init__(self, needed: Callable[[], Iterable[str]]) -> None:
        """`needed` gives the names of the bundles of all jobs that have not ended."""
        self._needed = needed
        self._started_at = time.time()
        self._used_at: dict[str, float] = {}
        self._orphans: dict[str, float] = {}

    def touch(self, name: str) -> None:
        """Note that a client relies on this bundle, which keeps it for `GRACE_S` at least."""
        self._used_at[name] = time.time()

    async def sweep(self, client: Client, settings: ClusterSettings) -> None:
        """Drop what is too old, then the least recently used until the rest fits."""
        js, keep = client.jetstream(), settings.retention
        stored: list[tuple[str, _Meta]] = []
        after = 0
        while found := await streams.next_stored(client, BUNDLE_STREAM, after, f"{META}.>"):
            stored.append((found.subject, msgspec.json.decode(found.data, type=_Meta)))
            after = found.sequence
        now, names = time.time(), {meta.name for _, meta in stored}
        self._used_at |= dict.fromkeys(self._needed(), now)
        self._used_at = {n: t for n, t in self._used_at.items() if n in names or now - t < GRACE_S}

        def used_at(meta: _Meta) -> float:
            return max(meta.mtime.timestamp(), self._used_at.get(meta.name, 0))

        excess = sum(meta.size for _, meta in stored) - in_bytes(keep.bundles_size)
        for subject, meta in sorted(stored, key=lambda item: used_at(item[1])):
            idle_s = now - used_at(meta)
            # A new leader does not know what the last one told clients, so it waits too.
            is_safe = min(idle_s, now - self._started_at) > GRACE_S
            is_due = excess > 0 or idle_s > keep.bundles
            # Jobs may have come since the sweep began.
            if is_safe and is_due and meta.name not in self._needed():
                await js.purge_stream(BUNDLE_STREAM, subject=subject)
                await streams.purge_subject(client, BUNDLE_STREAM, f"{CHUNKS}.{meta.nuid}")
                excess -= meta.size

        # Chunks with no name are of an upload that is under way, or whose leader died.
        chunks = (await js.stream_info(BUNDLE_STREAM, f"{CHUNKS}.>")).state.subjects or {}
        nameless = chunks.keys() - {f"{CHUNKS}.{meta.nuid}" for _, meta in stored}
        self._orphans = {subject: self._orphans.get(subject, now) for subject in nameless}
        for subject, since in self._orphans.items():
            if now - since > GRACE_S:
                await streams.purge_subject(client, BUNDLE_STREAM, subject)
