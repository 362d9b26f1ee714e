"""The shell of every control service: load, stand by, lead, and stand by again if replaced."""

import asyncio
import contextlib
import logging
from collections.abc import Iterable
from pathlib import Path

from nats.aio.client import Client
from prometheus_client import Counter, Gauge, Histogram, Metric

from podyard_proto import subjects
from podyard_proto.records import UnreadableLog
from podyard_shared import bus
from podyard_shared.bus import statestore, streams
from podyard_shared.bus.eventlog import Fenced, LogEntry, LogReader, LogWriter, Missing
from podyard_shared.daemon import monitoring, process
from podyard_shared.settings.cluster import SettingsFile
from podyard_shared.shell import lease
from podyard_shared.shell.housekeeping import Housekeeper
from podyard_shared.shell.lease import patiently
from podyard_shared.shell.service import Service
from podyard_shared.shell.turn_loop import Leader, reload_settings

log = logging.getLogger(__name__)

#: A leader that has stored nothing for this long is not healthy, though nobody may replace it.
_STUCK_S = 10.0


def run(service: Service, *, url: str, config: Path | None, http: str = "127.0.0.1:0") -> int:
    """Serve until SIGTERM or SIGINT, and return the exit code."""

    async def serve() -> None:
        # Stopping at any point is safe: a turn is either stored whole or counts for nothing.
        await process.until_signalled(Shell(service, config).serve(url, http))

    return process.main(service.name, serve)


class Shell:
    """One run of a control service. It replays the log, stands by, and leads when it can."""

    def __init__(self, service: Service, config: Path | None) -> None:
        self.service = service
        self._file = SettingsFile(config)
        self._client: Client | None = None
        self._leader: Leader | None = None
        self._standing_by = False
        #: The sequence of the snapshot that the core was built from.
        self._base = 0
        registry = self._registry = monitoring.new_registry(self._core_metrics)
        name = service.name
        self._events = Counter(
            "podyard_events", "Events stored in the log.", ["service"], registry=registry
        ).labels(name)
        self._turn_seconds = Histogram(
            "podyard_turn_seconds",
            "Time to decide and store a turn that had events.",
            ["service"],
            buckets=(0.001, 0.005, 0.025, 0.1, 0.5, 2.5),
            registry=registry,
        ).labels(name)
        self._lag_seconds = Histogram(
            "podyard_bus_lag_seconds",
            "From one service's decision until this one takes it up.",
            ["service"],
            buckets=(0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60),
            registry=registry,
        ).labels(name)
        Gauge(
            "podyard_leader", "1 on the leader, and 0 on a standby.", ["service"], registry=registry
        ).labels(name).set_function(lambda: self.leads)

    @property
    def leads(self) -> bool:
        leader = self._leader
        return leader is not None and leader.ready and leader.lease_age_s < lease.EXPIRY_S

    def trouble(self) -> str:
        """Why this process is not healthy, for /healthz; empty if it is."""
        if not (self._client and self._client.is_connected):
            return "not connected to the bus"
        if self._leader and self._leader.ready:
            return "" if self._leader.lease_age_s < _STUCK_S else "cannot append to the log"
        return "" if self._standing_by else "replaying the log"

    async def serve(self, url: str, http: str) -> None:
        targets = self._targets if self.service.targets else None
        server = await monitoring.serve(http, self._registry, self.trouble, targets)
        with contextlib.closing(server):
            while True:
                await self._connect_and_serve(url)
                assert self.service.rebuild is not None
                self.service = self.service.rebuild(None)

    async def _connect_and_serve(self, url: str) -> None:
        """Serve on one connection, and return when the core is stale and must be built anew.

        Closing the connection also ends every subscription that was made on it.
        """
        closed = asyncio.Event()
        client = self._client = await bus.connect(
            url,
            name=self.service.name,
            timeout=process.CONNECT_TIMEOUT_S,
            on_reconnect=self._on_reconnect,
            on_close=closed.set,
        )
        try:
            await process.race(self._term(client), closed.wait())
            raise bus.Unreachable(f"the server closed the connection: {client.last_error}")
        except Fenced as error:
            if not self.service.rebuild:
                raise
            log.warning("stood down", extra={"reason": str(error)})
        except Missing:
            head = await patiently(lambda: statestore.read_head(client, self.service.name))
            if head is None or head.sequence <= self._base:
                raise
            log.warning("fell behind the leader's snapshot")
        finally:
            self._leader, self._standing_by = None, False
            await bus.close(client)

    async def _term(self, client: Client) -> None:
        """Load the snapshot, stand by until the lease is free, and then lead."""
        name = self.service.name
        await patiently(lambda: streams.ensure_streams(client.jetstream(), self._file.settings))
        cursors = await patiently(lambda: self._load(client))

        def apply(entry: LogEntry) -> None:
            for event in entry.events:
                self.service.core.apply(event)
            cursors.update(entry.cursors)

        writer = LogWriter(client, name)
        async with LogReader(client, name, self._base).listening() as reader:
            await process.race(
                lease.stand_by(client, reader, writer, name, cursors, apply, self._on_caught_up),
                self._watch_settings(),
            )
        housekeeper = Housekeeper(client, self.service, self._file, self._base, reader.bytes)
        self._leader = Leader(
            client, self.service, self._file, writer, cursors, housekeeper, self._on_stored
        )
        self._leader.on_lag = self._lag_seconds.observe
        await self._leader.lead()

    async def _load(self, client: Client) -> dict[str, int]:
        """Build the core from its snapshot, and return how far that had read the other logs."""
        service, self._base = self.service, 0
        if await streams.last_stored(client, subjects.STATE_STREAM, subjects.restoring()):
            raise UnreadableLog("a restore has not finished; run `podyard restore` again")
        cursors: dict[str, int] = dict.fromkeys(service.follows, 0)
        snapshot = await statestore.load(client, service.name)
        if snapshot and service.state and service.rebuild:
            self.service = service.rebuild(snapshot.open(type(service.state())))
            self._base = snapshot.head.sequence
            cursors |= snapshot.head.cursors
        return cursors

    async def _watch_settings(self) -> None:
        while True:
            await asyncio.sleep(lease.RENEW_S)
            reload_settings(self._file)

    def _on_caught_up(self) -> None:
        self._standing_by = True
        log.info("standing by")

    def _on_stored(self, events: int, seconds: float) -> None:
        self._events.inc(events)
        self._turn_seconds.observe(seconds)

    def _on_reconnect(self) -> None:
        log.info("reconnected")
        if self._leader:
            self._leader.reconnected()

    def _targets(self) -> list[object]:
        return self.service.targets() if self._leader and self.service.targets else []

    def _core_metrics(self) -> Iterable[Metric]:
        """The core's metrics. A standby gives none, so that a sum counts nothing twice."""
        return self.service.metrics() if self._leader else ()
