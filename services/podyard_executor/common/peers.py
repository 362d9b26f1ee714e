"""How a job's hosts pass each other snapshots and executables, over TCP.

The executor serves, and workers and executors fetch. A request is a line of JSON with the job's
token. The answer is a `SnapshotHeader` and then the body; an executable is sent as if it were a
snapshot of step 0. If the request cannot be met, the connection just closes.
"""

import asyncio
import contextlib
import hmac
import os
import socket
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

import msgspec
import psutil
import xxhash

from podyard_executor.common.protocol import Context
from podyard_executor.common.slots import HEADER_BYTES, Damaged, Slot, SnapshotHeader
from podyard_proto.base import Name, Value
from podyard_proto.hosts import Part, Peer
from podyard_proto.limits import MIB
from podyard_proto.parsing import InvalidInput

#: A transfer is given up when the other side is silent for this long.
_SILENCE_S = 10.0
_CHUNK_BYTES = MIB


class PeerRequest(Value, frozen=True):
    """Asks a peer for one snapshot, a range of one part's bytes, or one executable."""

    job_id: str
    token: str
    #: Unless `executable` is set, the answer is the newest snapshot from step `first` to `last`.
    first: int = 0
    last: int = 2**62
    executable: Name | None = None
    part: Part | None = None
    #: The range of the body's bytes to send; by default all.
    start: int = 0
    stop: int | None = None


async def serve(address: str, find: Callable[[str], Context | None]) -> asyncio.Server:
    """Listen on a free port. `find` gives the context of a job on this host, by its id."""

    async def handle(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
            async with asyncio.timeout(_SILENCE_S):
                request = msgspec.json.decode(await reader.readline(), type=PeerRequest)
            context = find(request.job_id)
            if context is None or not hmac.compare_digest(
                request.token.encode(), context.token.encode()
            ):
                return
            with contextlib.closing(_answer(context, request)) as chunks:
                for chunk in chunks:
                    writer.write(chunk)
                    async with asyncio.timeout(_SILENCE_S):
                        await writer.drain()
                    await asyncio.sleep(0)  # Heartbeats go on during a long transfer.

    try:
        return await asyncio.start_server(handle, address, 0)
    except OSError as error:
        raise InvalidInput(f"cannot listen on the address {address!r}: {error}") from None


def _answer(context: Context, request: PeerRequest) -> Generator[bytes, None, None]:
    if request.executable:
        data = Path(context.executables, request.executable).read_bytes()
        yield SnapshotHeader(0, len(data), xxhash.xxh3_64_intdigest(data)).pack() + data
        return
    slots = [Slot(fd) for fd in context.slots]
    wanted = [slot for slot in slots if request.first <= slot.step <= request.last]
    if request.part:
        wanted = [slot for slot in wanted if slot.part == request.part]
    slot = max(wanted, key=lambda slot: slot.step, default=None)
    if slot is None or (header := slot.header()) is None:
        return
    fd = os.dup(slot.fd)  # The job may end while we send.
    try:
        yield header.pack()
        # If the worker overwrites the slot meanwhile, the receiver's checksum tells.
        span = range(header.size)[request.start : request.stop]
        for at in span[::_CHUNK_BYTES]:
            yield os.pread(fd, min(_CHUNK_BYTES, span.stop - at), HEADER_BYTES + at)
    finally:
        os.close(fd)


def fetch_snapshot(context: Context, peer: Peer, slot: Slot, first: int, last: int = 2**62) -> None:
    """Copy a peer's newest snapshot in a range of steps into a slot. Blocks; raises `Damaged`."""
    _copy(peer, PeerRequest(context.job_id, context.token, first, last), slot)


def fetch_part(context: Context, peer: Peer, slot: Slot, part: Part) -> None:
    """Copy one part of a sharded snapshot into a slot. Blocks; raises `Damaged`."""
    _copy(peer, PeerRequest(context.job_id, context.token, part=part), slot)


def fetch_span(
    context: Context, peer: Peer, part: Part, start: int, stop: int | None
) -> memoryview:
    """A range of a part's bytes. The checksum covers only whole parts, so the caller checks it."""
    request = PeerRequest(context.job_id, context.token, part=part, start=start, stop=stop)
    data = bytearray()
    with _ask(peer, request) as (header, chunks):
        for chunk in chunks:
            data += chunk
    if len(data) != len(range(header.size)[start:stop]):
        raise Damaged(f"what {peer.host} sent is cut short")
    return memoryview(data)


def _copy(peer: Peer, request: PeerRequest, slot: Slot) -> None:
    with _ask(peer, request) as (header, chunks):
        if header.size - os.fstat(slot.fd).st_size > psutil.virtual_memory().available // 2:
            raise Damaged(f"there is no room here for {peer.host}'s {header.size} bytes")
        slot.seal(header.step, slot.fill(chunks), header.checksum, header.part)


def fetch_executable(context: Context, peer: Peer, name: str) -> bytes:
    """The bytes of an executable that the peer has compiled. Blocks; raises `Damaged`."""
    with _ask(peer, PeerRequest(context.job_id, context.token, executable=name)) as (_, chunks):
        return b"".join(bytes(chunk) for chunk in chunks)


@contextlib.contextmanager
def _ask(peer: Peer, request: PeerRequest) -> Iterator[tuple[SnapshotHeader, Iterator[memoryview]]]:
    """Gives the answer's header and its chunks. Each chunk is valid only until the next."""

    def chunks(header: SnapshotHeader) -> Iterator[memoryview]:
        buffer, digest = memoryview(bytearray(_CHUNK_BYTES)), xxhash.xxh3_64()
        while size := stream.readinto(buffer):
            digest.update(buffer[:size])
            yield buffer[:size]
        is_whole = (request.start, request.stop) == (0, None)
        if is_whole and digest.intdigest() != header.checksum:
            raise Damaged(f"what {peer.host} sent fails its checksum")

    try:
        with (
            socket.create_connection((peer.address, peer.port), _SILENCE_S) as connection,
            connection.makefile("rb") as stream,
        ):
            connection.sendall(msgspec.json.encode(request) + b"\n")
            if (header := SnapshotHeader.unpack(stream.read(HEADER_BYTES))) is None:
                raise Damaged(f"{peer.host} does not have it")
            yield header, chunks(header)
    except OSError as error:
        raise Damaged(f"cannot read from {peer.host}: {error}") from None
