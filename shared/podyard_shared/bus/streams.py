"""The JetStream streams that a cluster keeps, and how they are read.

They are read by sequence, and never through a JetStream consumer. A consumer is state on a server,
so it is lost, or stops delivering, when that server fails.
"""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator

import msgspec
from nats.aio.client import Client
from nats.js import JetStreamContext
from nats.js.api import DiscardPolicy, RePublish, StorageType, StreamConfig
from nats.js.errors import APIError, NotFoundError

from podyard_proto import limits, subjects
from podyard_proto.parsing import InvalidInput
from podyard_proto.subjects import ANY, ROOT
from podyard_shared.bus import bundle_store
from podyard_shared.settings.cluster import ClusterSettings
from podyard_shared.settings.retention import in_bytes

log = logging.getLogger(__name__)

TIMEOUT_S = 2.0

_NO_MESSAGE = 10037
_NO_LEADER = 10008
_NOT_CLUSTERED = 10074
_NO_ROOM = 10047
_NO_PEERS = 10005
_NAME_IN_USE = 10058
#: The pause before each try of one read. They add up to about a second.
_ASKING_PAUSES_S = (0.0,) * 4 + (0.01,) * 12 + (0.1,) * 8
_LEAST_OUTPUT_BYTES = 2 * limits.MIB
_PURGE_MESSAGES = 16
_PURGE_TIMEOUT_S = 10.0
_WINDOW_MESSAGES = 32
_BACK_MESSAGES = 16
_WINDOW_BYTES = 2 * limits.MIB
_DUPLICATE_WINDOW_S = 120.0


class StoredMessage(msgspec.Struct, frozen=True):
    """One message of a stream, as JetStream's API returns it."""

    sequence: int = msgspec.field(name="seq")
    subject: str = ""
    data: bytes = b""
    #: The message's headers, not parsed.
    headers: bytes = msgspec.field(name="hdrs", default=b"")


class _Error(msgspec.Struct):
    """An error as JetStream's API reports it."""

    code: int = 0
    err_code: int = 0
    description: str = ""


class _Answer(msgspec.Struct):
    """JetStream's reply to a request for one message."""

    message: StoredMessage | None = None
    error: _Error = msgspec.field(default_factory=_Error)


_decode_answer = msgspec.json.Decoder(_Answer).decode


def configs(settings: ClusterSettings) -> list[StreamConfig]:
    keep = settings.retention
    # A full stream must refuse a write, not drop its own beginning.
    lasting = StreamConfig(
        storage=StorageType.FILE, num_replicas=settings.replicas, discard=DiscardPolicy.NEW
    )
    logs = [
        lasting.evolve(
            name=subjects.log_stream(service),
            subjects=[subjects.log(service), subjects.lease(service)],
            republish=RePublish(
                src=f"{ROOT}.*.{service}",
                dest=subjects.stored(service).replace("*", "{{wildcard(1)}}"),
            ),
            deny_delete=True,
        )
        for service in subjects.ALL_SERVICES
    ]
    state = lasting.evolve(name=subjects.STATE_STREAM, subjects=[f"{ROOT}.state.>"])
    # This is the stream of a JetStream object store, but without direct gets: a replica would
    # answer those, and it may be stale.
    bundles = lasting.evolve(
        name=subjects.BUNDLE_STREAM,
        subjects=[f"{bundle_store.CHUNKS}.>", f"{bundle_store.META}.>"],
        allow_rollup_hdrs=True,
    )
    output = lasting.evolve(
        name=subjects.OUTPUT_STREAM,
        subjects=[subjects.output(ANY, ANY, ANY, ANY)],
        discard=DiscardPolicy.OLD,
        max_bytes=in_bytes(keep.output_size),
        max_age=round(keep.output),
        duplicate_window=min(round(keep.output), _DUPLICATE_WINDOW_S),
    )
    archive = lasting.evolve(
        name=subjects.ARCHIVE_STREAM,
        subjects=[subjects.archived(ANY, ANY)],
        discard=DiscardPolicy.OLD,
        max_msgs_per_subject=1,
        max_age=round(keep.jobs),
        duplicate_window=min(round(keep.jobs), _DUPLICATE_WINDOW_S),
    )
    return [*logs, state, bundles, output, archive]


async def ensure_streams(js: JetStreamContext, settings: ClusterSettings | None = None) -> None:
    """Create what is missing. Of services that race to do so, any may win."""
    for config in configs(settings or ClusterSettings()):
        try:
            await js.stream_info(str(config.name))
        except NotFoundError:
            try:
                await _create(js, config)
            except APIError as error:
                if error.err_code != _NAME_IN_USE:  # Otherwise another service has just made it.
                    raise _explained(error, config) from None


async def _create(js: JetStreamContext, config: StreamConfig) -> None:
    """Create a stream, and make it smaller if the server's disk has no room for its size.

    NATS 2.10 also does not open a stream that it has, once the disk has become too small for it.
    Creating that stream again opens it, with its messages.
    """
    size = config.max_bytes
    while True:
        try:
            await js.add_stream(config.evolve(max_bytes=size))
            break
        except APIError as error:
            if error.err_code != _NO_ROOM or not size or size < 2 * _LEAST_OUTPUT_BYTES:
                raise
            size //= 2
    if size and size != config.max_bytes:
        # The size that only just fits would leave no room for the services' logs.
        await js.update_stream(config.evolve(max_bytes=size // 2))
        _warn_of_no_room(size // 2)


def _warn_of_no_room(kept_bytes: int | None) -> None:
    log.warning(
        "the NATS server has no room for retention.output_size, so less output is kept",
        extra={"kept_bytes": kept_bytes},
    )


async def adjust_streams(js: JetStreamContext, settings: ClusterSettings) -> None:
    """Bring existing streams in line with the settings. Copies are added, and never dropped."""
    for config in configs(settings):
        found = (await js.stream_info(str(config.name))).config
        wanted = found.evolve(num_replicas=max(found.num_replicas or 1, settings.replicas))
        if config.max_age:
            wanted.max_bytes, wanted.max_age = config.max_bytes or found.max_bytes, config.max_age
            wanted.duplicate_window = config.duplicate_window
        if wanted != found:
            try:
                await js.update_stream(wanted)
            except APIError as error:
                if error.err_code != _NO_ROOM or wanted.max_bytes == found.max_bytes:
                    raise _explained(error, wanted) from None
                _warn_of_no_room(found.max_bytes)
                await js.update_stream(wanted.evolve(max_bytes=found.max_bytes))


def _explained(error: APIError, config: StreamConfig) -> Exception:
    if error.err_code == _NOT_CLUSTERED:
        return InvalidInput(f"replicas = {config.num_replicas} needs a cluster of NATS servers")
    if error.err_code == _NO_ROOM:
        return InvalidInput(f"the NATS server has no room for {config.name}; free some of its disk")
    if error.err_code == _NO_PEERS:  # Not final: a server may only be late.
        error.description = (
            f"NATS knows fewer than {config.num_replicas} servers with room; "
            "if all of them are running, restart them"
        )
    return error


async def next_stored(
    client: Client, stream: str, after: int, subject: str = ">"
) -> StoredMessage | None:
    """The first message on `subject` whose sequence is above `after`."""
    return await _ask(client, stream, {"seq": after + 1, "next_by_subj": subject})


async def last_stored(client: Client, stream: str, subject: str) -> StoredMessage | None:
    return await _ask(client, stream, {"last_by_subj": subject})


async def scan(client: Client, stream: str, after: int) -> AsyncIterator[list[StoredMessage]]:
    """What the stream holds after a sequence, in order and in batches, up to its end."""
    window = 1
    while True:
        asked = (next_stored(client, stream, after + ahead) for ahead in range(window))
        answers = await asyncio.gather(*asked)
        batch = []
        for found in answers:
            if found is None:
                break
            if found.sequence > after:  # Every question about a gap gets the message after it.
                batch.append(found)
                after = found.sequence
        if batch:
            yield batch
        if None in answers:
            return
        largest = max(len(found.data) for found in batch)
        window = min(2 * len(batch), _WINDOW_MESSAGES, _WINDOW_BYTES // (largest + 1))


async def scan_back(
    client: Client, stream: str, subject: str, after: int, before: int
) -> AsyncGenerator[StoredMessage]:
    """The messages on `subject` between two sequences, newest first.

    JetStream only reads forwards. So this reads a span of sequences at a time, each before the
    last, and makes the span longer or shorter until it holds a few messages.
    """
    first, span = await next_stored(client, stream, after, subject), 1
    while first and first.sequence < before:
        start = at = max(before - 1 - span, first.sequence - 1)
        found: list[StoredMessage] = []
        while at < before - 1 and len(found) <= _BACK_MESSAGES:
            stored = await next_stored(client, stream, at, subject)
            if stored is None or stored.sequence >= before:
                break
            found.append(stored)
            at = stored.sequence
        if len(found) > _BACK_MESSAGES:
            span = max(1, (before - at) // 2)
            continue
        for stored in reversed(found):
            yield stored
        before = start + 1
        if len(found) < _BACK_MESSAGES // 4:
            span *= 2


async def purge_subject(client: Client, stream: str, subject: str, below: int = 2**63) -> None:
    """Drop the messages on `subject` whose sequence is under `below`, a few at a time.

    NATS 2.10.27 syncs its disk once for each message that such a purge removes. Meanwhile it
    stores nothing in that stream, and reads nothing from this connection.
    """
    js, after = client.jetstream(timeout=_PURGE_TIMEOUT_S), 0
    while (first := await next_stored(client, stream, after, subject)) and first.sequence < below:
        end, began = min(first.sequence + _PURGE_MESSAGES, below), time.monotonic()
        await js.purge_stream(stream, end, subject)
        after = end - 1
        await asyncio.sleep(time.monotonic() - began)  # Others get at least half of the time.


async def _ask(client: Client, stream: str, request: dict[str, object]) -> StoredMessage | None:
    """Ask for one message, and ask again for a while if the stream is said to have no leader.

    A server that is cut off from a stream's group says so too, and only the first answer arrives.
    A scan asks many questions at once, and would never end if each such answer failed them all.
    """
    subject, question = f"$JS.API.STREAM.MSG.GET.{stream}", msgspec.json.encode(request)
    for pause_s in _ASKING_PAUSES_S:
        await asyncio.sleep(pause_s)
        answer = _decode_answer((await client.request(subject, question, timeout=TIMEOUT_S)).data)
        if answer.message or answer.error.err_code == _NO_MESSAGE:
            return answer.message
        if answer.error.err_code != _NO_LEADER:
            break
    raise APIError(**msgspec.structs.asdict(answer.error))
