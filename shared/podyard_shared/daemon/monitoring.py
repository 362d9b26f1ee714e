"""/metrics and /healthz. They are served on the event loop, so a scrape sees a whole state."""

import asyncio
import contextlib
import ipaddress
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import msgspec
from prometheus_client import (
    CollectorRegistry,
    Metric,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)

from podyard_proto.parsing import InvalidInput
from podyard_shared.addresses import host_and_port

_TIMEOUT_S = 10
_TEXT = "text/plain; version=0.0.4; charset=utf-8"


@dataclass(eq=False)
class _Collector:
    """A function as a Prometheus collector."""

    collect: Callable[[], Iterable[Metric]]


def new_registry(collect: Callable[[], Iterable[Metric]]) -> CollectorRegistry:
    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = CollectorRegistry()
    ProcessCollector(namespace="podyard", registry=registry)
    registry.register(_Collector(collect))
    return registry


async def serve(
    address: str,
    registry: CollectorRegistry,
    trouble: Callable[[], str],
    targets: Callable[[], list[object]] | None = None,
) -> asyncio.Server:
    """Listen on HOST:PORT. `trouble` says why the process is not healthy, or nothing."""

    def respond(path: str) -> tuple[str, str, bytes]:
        if path == "/metrics":
            return "200 OK", _TEXT, generate_latest(registry)
        if path != "/healthz" and not (targets and path == "/targets"):
            return "404 Not Found", _TEXT, b"try /metrics or /healthz\n"
        # Prometheus keeps the targets that it has, if it is refused new ones.
        if why := trouble():
            return "503 Service Unavailable", _TEXT, f"{why}\n".encode()
        if targets and path == "/targets":
            return "200 OK", "application/json", msgspec.json.encode(targets())
        return "200 OK", _TEXT, b"ok\n"

    async def handle(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        dropped = OSError, EOFError, IndexError, asyncio.LimitOverrunError
        with contextlib.closing(writer), contextlib.suppress(*dropped):
            async with asyncio.timeout(_TIMEOUT_S):
                request = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1")
                status, kind, body = respond(request.split()[1].partition("?")[0])
                writer.write(
                    f"HTTP/1.1 {status}\r\nContent-Type: {kind}"
                    f"\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n".encode()
                    + body
                )
                await writer.drain()

    host, _, port = address.rpartition(":")
    try:
        return await asyncio.start_server(handle, host.strip("[]") or "127.0.0.1", int(port))
    except (OSError, ValueError, OverflowError) as error:
        raise InvalidInput(f"cannot serve /metrics on {address!r}: {error}") from None


def address_of(server: asyncio.Server, own: str) -> str:
    """Where others find the server, as HOST:PORT. They know this host by the address `own`."""
    host, port = server.sockets[0].getsockname()[:2]
    bound = ipaddress.ip_address(host)
    host = own if bound.is_unspecified or bound.is_loopback else host
    return host_and_port(host, port)
