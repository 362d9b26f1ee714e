"""What a leader does beside its turns, so that start-up time and disk stay bounded."""

import asyncio
import contextlib
import ctypes
import logging
import time

from nats.aio.client import Client

from podyard_proto import limits, records
from podyard_proto.parsing import InvalidInput
from podyard_proto.records import StateHead, UnreadableLog
from podyard_shared import bus
from podyard_shared.bus import statestore, streams
from podyard_shared.bus.eventlog import LogWriter
from podyard_shared.bus.statestore import StateSnapshot
from podyard_shared.settings.cluster import SettingsFile
from podyard_shared.settings.retention import in_bytes
from podyard_shared.shell.service import Service

log = logging.getLogger(__name__)

#: A snapshot is due after this many records or bytes of log, which bounds what a restart replays. A
#: state that is larger than that waits for as many bytes as it has itself.
SNAPSHOT_RECORDS = 2000
SNAPSHOT_BYTES = 8 * limits.MIB
_ROUND_S = 60.0


class Housekeeper:
    """Stores snapshots of a leader's state, and purges what they and retention make needless."""

    def __init__(
        self, client: Client, service: Service, file: SettingsFile, sequence: int, replayed: int
    ) -> None:
        """The last snapshot is at `sequence`, and `replayed` bytes of the log have followed it."""
        self._client, self._service, self._file = client, service, file
        self._sequence, self._bytes = sequence, -replayed
        self._state_bytes = 0
        self._taken: tuple[StateHead, bytes] | None = None
        self._wake = asyncio.Event()

    def wake(self) -> None:
        self._wake.set()

    def after_turn(self, writer: LogWriter, cursors: dict[str, int]) -> None:
        """Encode the state if a snapshot is due. Only between turns does it match the log."""
        grown = writer.bytes - self._bytes >= max(SNAPSHOT_BYTES, self._state_bytes)
        if self._service.state and (grown or writer.sequence - self._sequence >= SNAPSHOT_RECORDS):
            state = bus.encode(self._service.state())
            head = StateHead(records.FORMAT, time.time(), writer.sequence, dict(cursors))
            self._sequence, self._bytes = writer.sequence, writer.bytes
            self._taken, self._state_bytes = (head, state), len(state)
            self.wake()

    async def run(self) -> None:
        while True:
            self._wake.clear()
            pause_s = _ROUND_S
            try:
                await self._round()
            except (InvalidInput, UnreadableLog) as error:
                log.error("cannot tidy the store", extra={"error": str(error)})
            except bus.BUS_ERRORS as error:
                log.warning("cannot tidy the store yet", extra={"error": bus.describe(error)})
                pause_s = 5.0
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause_s):
                    await self._wake.wait()

    async def _round(self) -> None:
        client, service, settings = self._client, self._service, self._file.settings
        await self._save()
        _return_free_memory()
        await statestore.purge(client, service.name, in_bytes(settings.retention.events_size))
        if service.upkeep:
            await service.upkeep(client, settings)
        if service.adjusts_streams:
            await streams.adjust_streams(client.jetstream(), settings)

    async def _save(self) -> None:
        if (taken := self._taken) and self._service.state:
            snapshot = await asyncio.to_thread(StateSnapshot.of, self._service.name, *taken)
            # The records that a snapshot replaces are purged, so first check that it decodes.
            snapshot.open(type(self._service.state()))
            if await statestore.save(self._client, snapshot):
                extra = {"sequence": snapshot.head.sequence, "bytes": len(snapshot.packed)}
                log.info("stored a snapshot", extra=extra)
            if self._taken is taken:
                self._taken = None


def _return_free_memory() -> None:
    """Storing a snapshot takes several times its size for a moment, and glibc would keep that."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
