"""The shell of every control service: replay, listen, decide, store, and only then send."""

import asyncio
import contextlib
import logging
import signal
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import TypeVar

from nats.aio.client import Client
from nats.errors import NoRespondersError
from prometheus_client import Counter, Histogram

from podyard_proto import subjects
from podyard_proto.base import Message
from podyard_proto.parsing import InvalidInput
from podyard_shared import bus, eventlog, monitoring, process
from podyard_shared.core import Absent, Configured, Input, Reconnected
from podyard_shared.eventlog import Entry
from podyard_shared.intake import Intake
from podyard_shared.service import Service
from podyard_shared.settings import SettingsFile
from podyard_shared.streams import ensure_streams

log = logging.getLogger(__name__)
T = TypeVar("T")

_TICK_S = 0.1
_RELOAD_S = 0.5
_PROBE_TIMEOUT_S = 1.0
_QUEUE_ITEMS = 20_000
_TURN_ITEMS = 1000


def run(service: Service, *, url: str, config: Path | None, http: str = "127.0.0.1:0") -> int:
    """Serve until SIGTERM or SIGINT, and return the exit code."""

    async def serve() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        # Stopping at any point is safe: a turn is either stored whole or counts for nothing.
        await process.race(Shell(service, config).serve(url, http), stop.wait())

    return process.main(service.name, serve)


class Shell:
    def __init__(self, service: Service, config: Path | None) -> None:
        self._service = service
        self._config = config
        #: `None` is a tick.
        self._queue: asyncio.Queue[Input | Entry | None] = asyncio.Queue(_QUEUE_ITEMS)
        self._cursors: dict[str, int] = dict.fromkeys(service.follows, 0)
        self._probes: dict[str, asyncio.Task[None]] = {}
        self._client: Client | None = None
        self._ready = False
        self._registry = monitoring.new_registry(service.metrics)
        self._events = Counter(
            "podyard_events", "Events stored in the log.", ["service"], registry=self._registry
        ).labels(service.name)
        self._turn_seconds = Histogram(
            "podyard_turn_seconds",
            "Time to decide and store a turn that had events.",
            ["service"],
            buckets=(0.001, 0.005, 0.025, 0.1, 0.5, 2.5),
            registry=self._registry,
        ).labels(service.name)

    def trouble(self) -> str:
        if not (self._client and self._client.is_connected):
            return "not connected to the bus"
        return "" if self._ready else "replaying the log"

    async def serve(self, url: str, http: str) -> None:
        file = SettingsFile(self._config)
        self._offer(Configured(file.settings))
        self._offer(Reconnected())
        closed = asyncio.Event()
        async with contextlib.AsyncExitStack() as stack:
            server = await monitoring.serve(http, self._registry, self.trouble)
            stack.callback(server.close)
            client = self._client = await bus.connect(
                url,
                name=self._service.name,
                timeout=process.CONNECT_TIMEOUT_S,
                on_reconnect=self._on_reconnect,
                on_close=closed.set,
            )
            stack.push_async_callback(bus.close, client)
            stack.push_async_callback(lambda: bus.cancel(*self._probes.values()))
            writer = await self._take_over(client)
            intake = Intake(client, self._service, self._offer)
            stack.push_async_callback(intake.close)
            await intake.open()
            await _patiently(client.flush)
            self._ready = True
            log.info("ready", extra={"sequence": writer.sequence})
            await process.race(
                self._take_turns(client, writer),
                self._tick(client),
                self._reload(file),
                self._background(client),
                closed.wait(),
                *(self._follow(client, other) for other in self._service.follows),
            )
            raise bus.Unreachable(f"the server closed the connection: {client.last_error}")

    async def _take_over(self, client: Client) -> eventlog.Writer:
        """Replay the log, then append to it, which fences any earlier writer."""
        js, name = client.jetstream(), self._service.name
        await _patiently(lambda: ensure_streams(js))
        sequence = 0
        async with contextlib.aclosing(eventlog.read(js, name, 0)) as entries:
            while True:
                last = await _patiently(lambda: eventlog.last_sequence(js, name))
                while sequence < last:
                    entry = await anext(entries)
                    for event in entry.events:
                        self._service.core.apply(event)
                    self._cursors |= entry.cursors or {}
                    sequence = entry.sequence
                writer = eventlog.Writer(js, name, sequence)
                # Nothing is decided yet, so if the earlier writer got in first, just read on.
                with contextlib.suppress(eventlog.Fenced):
                    await writer.append([], self._cursors, time.time())
                    return writer

    async def _take_turns(self, client: Client, writer: eventlog.Writer) -> None:
        while True:
            items = [await self._queue.get()]
            while len(items) < _TURN_ITEMS and not self._queue.empty():
                items.append(self._queue.get_nowait())
            now, began = time.time(), time.monotonic()
            turn = self._service.core.decide(list(self._unpack(items)), now)
            if turn.events:
                await writer.append(turn.events, self._cursors, now)
                self._events.inc(len(turn.events))
                self._turn_seconds.observe(time.monotonic() - began)
            for subject, message in turn.sends:
                await bus.send(client, subject, message)
            for subject in turn.probes:
                if subject not in self._probes:
                    self._probes[subject] = asyncio.create_task(self._probe(client, subject))
            for event in turn.events:
                _log_event(event)
            await asyncio.sleep(0)  # A full queue must not starve the connection.

    def _unpack(self, items: list[Input | Entry | None]) -> Iterator[Input]:
        for item in items:
            if isinstance(item, Entry):
                self._cursors[item.service] = item.sequence
                yield from item.events
            elif item is not None:
                yield item

    def _offer(self, item: Input | None) -> bool:
        if self._queue.full():
            return False
        self._queue.put_nowait(item)
        return True

    def _on_reconnect(self) -> None:
        log.info("reconnected")
        self._offer(Reconnected())

    async def _follow(self, client: Client, other: subjects.Service) -> None:
        cursor = self._cursors[other]

        async def follow() -> None:
            nonlocal cursor
            async with contextlib.aclosing(eventlog.read(client.jetstream(), other, cursor)) as new:
                async for entry in new:
                    if entry.cursors is not None:
                        await self._queue.put(entry)
                        cursor = entry.sequence

        await _patiently(follow)

    async def _tick(self, client: Client) -> None:
        """Ticks go round by the bus, so a core that hears nothing is not told that time passes."""

        async def on_tick(_: object) -> None:
            self._offer(None)

        subject = client.new_inbox()
        await client.subscribe(subject, cb=on_tick)
        while True:
            await bus.send(client, subject, Message())
            await asyncio.sleep(_TICK_S)

    async def _probe(self, client: Client, subject: str) -> None:
        try:
            await client.request(subject, b"", timeout=_PROBE_TIMEOUT_S)
        except NoRespondersError:
            self._offer(Absent(subject))
        except bus.BUS_ERRORS:
            pass  # Silence proves nothing.
        finally:
            del self._probes[subject]

    async def _background(self, client: Client) -> None:
        def offer(item: Input) -> None:
            self._offer(item)

        if self._service.background:
            await self._service.background(client, offer)
        await asyncio.Event().wait()

    async def _reload(self, file: SettingsFile) -> None:
        while True:
            await asyncio.sleep(_RELOAD_S)
            try:
                if settings := file.reload():
                    await self._queue.put(Configured(settings))
                    log.info("reloaded the settings")
            except InvalidInput as error:
                log.error("kept the old settings", extra={"error": str(error)})


async def _patiently(call: Callable[[], Awaitable[T]]) -> T:
    """Repeat a call to the bus until the bus is back."""
    while True:
        try:
            return await call()
        except bus.BUS_ERRORS as error:
            log.warning("waiting for the bus", extra={"error": repr(error)})
            await asyncio.sleep(0.5)


def _log_event(event: Message) -> None:
    # Only these fields: others may hold a job's secrets.
    if hasattr(event, "reason"):
        fields = {key: getattr(event, key, None) for key in ("job_id", "host", "reason")}
        log.info(type(event).__name__, extra={k: v for k, v in fields.items() if v})
