"""How a job's hosts pass each other snapshots and executables, over TCP.

The executor serves, and workers and executors fetch. A request is a line of JSON with the job's
token. The answer is a `SnapshotHeader` and then the range of the body that was asked for; an
executable is sent as if it were a snapshot of step 0. If the request cannot be met, the connection
just closes. A request to write a share of a checkpoint is answered as `share_requests` says.

The executor's event loop only reads requests. Threads send the answers with `sendfile`, so the
bytes pass through neither the loop nor Python. A large body is fetched as many ranges, several at a
time, since one TCP stream fills only a fraction of a fast link.
"""

import asyncio
import contextlib
import hmac
import os
import socket
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec
import psutil
from msgspec.structs import replace

from podyard_executor.common.protocol import Context, ShareRequest
from podyard_executor.common.snapshot_slots import (
    HEADER_BYTES,
    Damaged,
    Slot,
    SnapshotHeader,
    checksum_of,
)
from podyard_executor.common.threads import map_in_threads
from podyard_proto.base import Count, Name, Value
from podyard_proto.hosts import Part, Peer
from podyard_proto.limits import MIB
from podyard_proto.parsing import InvalidInput

#: A transfer is given up when the other side is silent for this long.
_SILENCE_S = 10.0
#: The most connections of one fetch at a time.
_STREAMS = 4
#: The most that one request of a fetch asks for, so that no peer keeps a sending thread for long.
_RANGE_BYTES = 64 * MIB
#: The most answers that a host sends at once, and the most that it has accepted and not finished.
_SENDING_THREADS = 16
_MOST_PENDING = 256
#: A request may hold a cut, which names all of a job's hosts.
_REQUEST_BYTES = MIB

#: Writes a share of a job's checkpoint, and talks with the lead that asked for it.
WriteShare = Callable[
    [str, ShareRequest, asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]
]


class PeerRequest(Value, frozen=True, omit_defaults=True):
    """Asks a peer for a range of the bytes of one snapshot, part, slot or executable."""

    job_id: str
    token: str
    #: Unless `executable` or `slot` is set, the answer is the newest snapshot from step `first` to
    #: `last`.
    first: int = 0
    last: int = 2**62
    executable: Name | None = None
    part: Part | None = None
    #: The range of the body's bytes to send, as in a slice; by default all.
    start: int = 0
    stop: int | None = None
    #: The index of a slot that is still being filled. Its answer has no checksum.
    slot: Count | None = None
    share: ShareRequest | None = None


class _OpenBody(NamedTuple):
    """The file that an answer is sent from. It stays readable even if the job ends meanwhile."""

    file: BinaryIO
    #: Where the body starts in the file.
    offset: int
    #: `None` for a file that is all body.
    header: SnapshotHeader | None


async def serve(
    address: str, find: Callable[[str], Context | None], write_share: WriteShare | None = None
) -> asyncio.Server:
    """Listen on a free port. `find` gives the context of a job on this host, by its id."""
    senders, room = ThreadPoolExecutor(_SENDING_THREADS, "peers"), asyncio.Semaphore(_MOST_PENDING)

    async def handle(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with (
            contextlib.closing(writer),
            contextlib.suppress(OSError, ValueError, msgspec.DecodeError),
        ):
            async with asyncio.timeout(_SILENCE_S):
                request = msgspec.json.decode(await reader.readline(), type=PeerRequest)
            context = find(request.job_id)
            if context is None or not hmac.compare_digest(
                request.token.encode(), context.token.encode()
            ):
                return
            if request.share and write_share:
                await write_share(request.job_id, request.share, reader, writer)
                return
            if room.locked() or (body := _open(context, request)) is None:
                return
            async with room:
                connection = writer.get_extra_info("socket").dup()
                writer.close()  # The connection is now the thread's alone.
                await asyncio.wrap_future(senders.submit(_send, connection, body, request))

    try:
        return await asyncio.start_server(
            handle, address, 0, backlog=_MOST_PENDING, limit=_REQUEST_BYTES
        )
    except OSError as error:
        raise InvalidInput(f"cannot listen on the address {address!r}: {error}") from None


def _open(context: Context, request: PeerRequest) -> _OpenBody | None:
    """What the request asks for; `None` if this host does not have it."""
    if request.executable:
        return _OpenBody(Path(context.executables, request.executable).open("rb"), 0, None)
    if request.slot is None:
        held = [(header, fd) for fd in context.slots if (header := Slot(fd).header())]
        wanted = [
            (header, fd)
            for header, fd in held
            if request.first <= header.step <= request.last and request.part in (None, header.part)
        ]
    else:
        fds = context.slots[request.slot : request.slot + 1]
        sizes = (max(os.fstat(fd).st_size - HEADER_BYTES, 0) for fd in fds)
        wanted = [(SnapshotHeader(0, size, 0), fd) for size, fd in zip(sizes, fds, strict=True)]
    if not wanted:
        return None
    header, fd = max(wanted, key=lambda found: found[0].step)
    return _OpenBody(os.fdopen(os.dup(fd), "rb"), HEADER_BYTES, header)


def _send(connection: socket.socket, body: _OpenBody, request: PeerRequest) -> None:
    """If the worker overwrites the slot meanwhile, the receiver's checksum tells."""
    with connection, body.file:
        if (header := body.header) is None:
            data = memoryview(body.file.read())
            header = SnapshotHeader(0, len(data), checksum_of(data))
        connection.settimeout(_SILENCE_S)
        connection.sendall(header.pack())
        if span := range(header.size)[request.start : request.stop]:
            connection.sendfile(body.file, body.offset + span.start, len(span))


def fetch_snapshot(context: Context, peer: Peer, slot: Slot, first: int, last: int = 2**62) -> None:
    """Copy a peer's newest snapshot in a range of steps into a slot. Blocks; raises `Damaged`."""
    _copy(peer, PeerRequest(context.job_id, context.token, first, last), slot)


def fetch_part(context: Context, peer: Peer, slot: Slot, part: Part) -> None:
    """Copy one part of a sharded snapshot into a slot. Blocks; raises `Damaged`."""
    _copy(peer, PeerRequest(context.job_id, context.token, part=part), slot)


def fetch_span(context: Context, peer: Peer, part: Part, buffer: memoryview, start: int) -> None:
    """Fill `buffer` with a part's bytes from `start` on. The caller checks them.

    A negative `start` counts from the part's end.
    """
    _receive(peer, PeerRequest(context.job_id, context.token, part=part), buffer, start)


def fetch_unsealed(context: Context, peer: Peer, slot: int, buffer: memoryview, start: int) -> None:
    """Fill `buffer` from a slot that the peer is still filling. The caller checks the bytes."""
    _receive_in_ranges(peer, PeerRequest(context.job_id, context.token, slot=slot), buffer, start)


def fetch_executable(context: Context, peer: Peer, name: str) -> bytes:
    """The bytes of an executable that the peer has compiled. Blocks; raises `Damaged`."""
    request = PeerRequest(context.job_id, context.token, executable=name)
    with _ask(peer, request) as (header, connection):
        body = memoryview(bytearray(header.size))
        _read_exactly(peer, connection, body)
    _check(peer, header, body)
    return bytes(body)


def _copy(peer: Peer, request: PeerRequest, slot: Slot) -> None:
    with _ask(peer, replace(request, stop=0)) as (header, _):
        if header.size - os.fstat(slot.fd).st_size > psutil.virtual_memory().available // 2:
            raise Damaged(f"there is no room here for {peer.host}'s {header.size} bytes")
    body = slot.overwrite(header.size)
    _receive_in_ranges(peer, replace(request, first=header.step, last=header.step), body, 0)
    _check(peer, header, body)
    slot.seal_with(header)


def _check(peer: Peer, header: SnapshotHeader, body: memoryview) -> None:
    if not header.matches(body):
        raise Damaged(f"what {peer.host} sent fails its checksum")


def _receive_in_ranges(peer: Peer, request: PeerRequest, buffer: memoryview, start: int) -> None:
    def receive(at: int) -> None:
        _receive(peer, request, buffer[at : at + _RANGE_BYTES], start + at)

    map_in_threads(receive, range(0, len(buffer), _RANGE_BYTES), len(buffer), _STREAMS)


def _receive(peer: Peer, request: PeerRequest, buffer: memoryview, start: int) -> None:
    # A range that counts from the end, and reaches it, has no stop.
    ranged = replace(request, start=start, stop=start + len(buffer) or None)
    with _ask(peer, ranged) as (_, connection):
        _read_exactly(peer, connection, buffer)


def _read_exactly(peer: Peer, connection: socket.socket, buffer: memoryview) -> None:
    while buffer:
        if not (count := connection.recv_into(buffer)):
            raise Damaged(f"what {peer.host} sent is cut short")
        buffer = buffer[count:]


@contextlib.contextmanager
def _ask(peer: Peer, request: PeerRequest) -> Iterator[tuple[SnapshotHeader, socket.socket]]:
    """Gives the answer's header, and the connection on which its bytes follow."""
    try:
        with socket.create_connection((peer.address, peer.port), _SILENCE_S) as connection:
            connection.sendall(msgspec.json.encode(request) + b"\n")
            head = bytearray(HEADER_BYTES)
            with contextlib.suppress(Damaged):  # With no answer, `head` holds no header.
                _read_exactly(peer, connection, memoryview(head))
            if (header := SnapshotHeader.unpack(bytes(head))) is None:
                raise Damaged(f"{peer.host} does not have it")
            yield header, connection
    except OSError as error:
        raise Damaged(f"cannot read from {peer.host}: {error}") from None
