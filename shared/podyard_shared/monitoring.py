"""/metrics and /healthz. They are served on the event loop, so a scrape sees a whole state."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest

from podyard_proto.parsing import InvalidInput

_TIMEOUT_S = 10


@dataclass(eq=False)
class _Collector:
    collect: Callable[[], Iterable[Metric]]


def new_registry(collect: Callable[[], Iterable[Metric]]) -> CollectorRegistry:
    registry = CollectorRegistry()
    ProcessCollector(namespace="podyard", registry=registry)
    registry.register(_Collector(collect))
    return registry


async def serve(
    address: str, registry: CollectorRegistry, trouble: Callable[[], str]
) -> asyncio.Server:
    """Listen on HOST:PORT. `trouble` says why the process is not healthy, or nothing."""

    def respond(path: str) -> tuple[str, bytes]:
        if path == "/metrics":
            return "200 OK", generate_latest(registry)
        if path != "/healthz":
            return "404 Not Found", b"try /metrics or /healthz\n"
        if why := trouble():
            return "503 Service Unavailable", f"{why}\n".encode()
        return "200 OK", b"ok\n"

    async def handle(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        dropped = OSError, EOFError, IndexError, asyncio.LimitOverrunError
        with contextlib.closing(writer), contextlib.suppress(*dropped):
            async with asyncio.timeout(_TIMEOUT_S):
                request = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1")
                status, body = respond(request.split()[1].partition("?")[0])
                writer.write(
                    f"HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8"
                    f"\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n".encode()
                    + body
                )
                await writer.drain()

    host, _, port = address.rpartition(":")
    try:
        return await asyncio.start_server(handle, host.strip("[]") or "127.0.0.1", int(port))
    except (OSError, ValueError, OverflowError) as error:
        raise InvalidInput(f"cannot serve /metrics on {address!r}: {error}") from None
