"""A service while it leads: listen, decide, store, and only then send."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator

from nats.aio.client import Client

from podyard_proto import subjects
from podyard_proto.base import Message
from podyard_proto.parsing import InvalidInput
from podyard_shared import bus
from podyard_shared.bus.eventlog import LogEntry, LogReader, LogWriter
from podyard_shared.daemon import process
from podyard_shared.settings.cluster import SettingsFile
from podyard_shared.shell import lease
from podyard_shared.shell.core import Absent, Configured, Input, Reconnected
from podyard_shared.shell.housekeeping import Housekeeper
from podyard_shared.shell.intake import Intake
from podyard_shared.shell.service import Service

log = logging.getLogger(__name__)

_TICK_S = 0.1
_RELOAD_S = 0.5
_PROBE_TIMEOUT_S = 0.25
#: How long a client takes to move to another server when its own has died.
_MOVE_S = 0.7
_QUEUE_ITEMS = 20_000
_TURN_ITEMS = 1000


class Leader:
    """The loop of a service that holds the lease. It queues inputs, and takes turns on them."""

    def __init__(
        self,
        client: Client,
        service: Service,
        file: SettingsFile,
        writer: LogWriter,
        cursors: dict[str, int],
        housekeeper: Housekeeper,
        stored: Callable[[int, float], None],
    ) -> None:
        """`stored` is told of each turn that had events: how many, and how long it took."""
        self._client, self._service, self._file = client, service, file
        self._writer, self._cursors = writer, cursors
        self._housekeeper, self._stored = housekeeper, stored
        #: What waits for the next turn. `None` is a tick, which only says that time has passed.
        self._queue: asyncio.Queue[Input | LogEntry | None] = asyncio.Queue(_QUEUE_ITEMS)
        #: Other services' log entries can be large, so only this many may wait in the queue.
        self._entry_permits = asyncio.Semaphore(32)
        self._probes: dict[str, asyncio.Task[None]] = {}
        self.ready = False
        #: Called with the age of each turn of another service, as that turn reaches the core.
        self.on_lag: Callable[[float], None] = lambda _: None

    @property
    def lease_age_s(self) -> float:
        return lease.age_s(self._writer)

    def reconnected(self) -> None:
        # A standby need not wait for a leader that has left the bus.
        self._writer.confirmed_at = -math.inf
        self._enqueue(Reconnected())

    async def lead(self) -> None:
        """Lead until something raises. That is usually `Fenced`: another run has taken over."""
        self._enqueue(Configured(self._file.settings))
        self._enqueue(Reconnected())
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(lambda: bus.cancel(*self._probes.values()))
            intake = Intake(self._client, self._service, self._enqueue, self._writer)
            stack.push_async_callback(intake.close)
            await intake.open()
            await lease.patiently(lambda: bus.flush(self._client))
            self.ready = True
            log.info("ready", extra={"sequence": self._writer.sequence})
            await process.race(
                self._take_turns(),
                self._tick(),
                self._reload(),
                self._background(),
                self._housekeeper.run(),
                *map(self._follow, self._service.follows),
            )

    async def _take_turns(self) -> None:
        writer = self._writer
        while True:
            items = [await self._queue.get()]
            while len(items) < _TURN_ITEMS and not self._queue.empty():
                items.append(self._queue.get_nowait())
            now, began = time.time(), time.monotonic()
            turn = self._service.core.decide(list(self._unpack(items)), now)
            await lease.store_or_renew(writer, turn.events, self._cursors, now)
            if turn.events:
                self._stored(len(turn.events), time.monotonic() - began)
            await lease.confirm(writer, self._cursors)
            for subject, message in turn.sends:
                await bus.send(self._client, subject, message)
            for order in turn.orders:
                self._service.carry_out(order)
            for subject in turn.probes:
                if subject not in self._probes:
                    self._probes[subject] = asyncio.create_task(self._probe(subject))
            for event in turn.events:
                _log_event(event)
            self._housekeeper.after_turn(writer, self._cursors)
            await asyncio.sleep(0)  # A full queue must not starve the connection.

    def _unpack(self, items: list[Input | LogEntry | None]) -> Iterator[Input]:
        for item in items:
            if isinstance(item, LogEntry):
                self._cursors[item.service] = item.sequence
                self._entry_permits.release()
                if item.events:
                    self.on_lag(max(0.0, time.time() - item.time))
                yield from item.events
            elif item is not None:
                yield item

    def _enqueue(self, item: Input | None) -> bool:
        if self._queue.full():
            return False
        self._queue.put_nowait(item)
        return True

    async def _follow(self, other: subjects.Service) -> None:
        async with LogReader(self._client, other, self._cursors[other]).listening() as reader:
            while True:
                for entry in await lease.patiently(lambda: reader.read(2 * lease.RENEW_S)) or ():
                    await self._entry_permits.acquire()
                    await self._queue.put(entry)

    async def _tick(self) -> None:
        """Send ticks to ourselves by way of the bus.

        So a core that is cut off is not told that time passes, and takes no silence for death.
        """

        async def on_tick(_: object) -> None:
            self._enqueue(None)

        subject = self._client.new_inbox()
        await self._client.subscribe(subject, cb=on_tick)
        while True:
            await bus.send(self._client, subject, Message())
            await asyncio.sleep(_TICK_S)

    async def _probe(self, subject: str) -> None:
        try:
            absent = await lease.is_absent(self._client, subject, _PROBE_TIMEOUT_S)
            if absent and self._file.settings.replicas > 1:
                await asyncio.sleep(_MOVE_S)
                absent = await lease.is_absent(self._client, subject, _PROBE_TIMEOUT_S)
            if absent:
                self._enqueue(Absent(subject))
        finally:
            del self._probes[subject]

    async def _background(self) -> None:
        def enqueue(item: Input) -> None:
            self._enqueue(item)

        if self._service.background:
            await self._service.background(self._client, enqueue)
        await asyncio.Event().wait()

    async def _reload(self) -> None:
        while True:
            await asyncio.sleep(_RELOAD_S)
            if reload_settings(self._file):
                await self._queue.put(Configured(self._file.settings))
                self._housekeeper.wake()


def reload_settings(file: SettingsFile) -> bool:
    """Whether the settings have changed. A bad file is logged, and the old settings stay."""
    try:
        if file.reload():
            log.info("reloaded the settings")
            return True
    except InvalidInput as error:
        log.error("kept the old settings", extra={"error": str(error)})
    return False


def _log_event(event: Message) -> None:
    # Only these fields are logged, because others may hold a job's secrets.
    if hasattr(event, "reason"):
        fields = {key: getattr(event, key, None) for key in ("job_id", "host", "pod", "reason")}
        log.info(type(event).__name__, extra={k: v for k, v in fields.items() if v})
