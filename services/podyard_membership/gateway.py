"""Services for hosts that depend on which jobs they have: relaying progress, and reading code.

The bus can prove which host speaks, but only membership knows which jobs are that host's.
"""

import asyncio
import contextlib
from collections.abc import Callable

import msgspec
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js.errors import NotFoundError

from podyard_membership.state import State
from podyard_proto import subjects
from podyard_proto.bundle_reads import BundleChunk, ReadBundle
from podyard_proto.output import Partitions, Progress
from podyard_proto.replies import Refused
from podyard_proto.subjects import ANY
from podyard_shared import bus
from podyard_shared.bus.bundle_store import CHUNKS, object_name
from podyard_shared.bus.streams import next_stored
from podyard_shared.shell.intake import MALFORMED, reply_address

#: Reads are answered one at a time, so that heartbeats never wait behind many megabytes.
_WAITING_READS = 10_000

_decode_progress = msgspec.json.Decoder(Progress | Partitions).decode


class Gateway:
    """Relays a host's progress to clients and serves it bundles, for its own jobs only."""

    def __init__(self, state: Callable[[], State]) -> None:
        self._state = state

    async def serve(self, client: Client, _offer: object) -> None:
        async def on_progress(message: Msg) -> None:
            host, kind, user, job_id = message.subject.split(".")[-4:]
            job = self._state().jobs.get(job_id)
            if job and job.placed.user == user and host in job.hosts:
                with contextlib.suppress(*MALFORMED):
                    update = _decode_progress(message.data)
                    if kind == "progress" and isinstance(update, Progress):
                        await bus.send(client, subjects.progress(user, job_id), update)
                    elif isinstance(update, Partitions) and update.host == host:
                        await bus.send(client, subjects.partitions(user, job_id), update)

        async def on_read(message: Msg) -> None:
            # With no answer, the host asks again.
            with contextlib.suppress(*MALFORMED, *bus.BUS_ERRORS):
                if reply_to := reply_address(message):
                    request = msgspec.json.decode(message.data, type=ReadBundle)
                    host = message.subject.rpartition(".")[2]
                    await bus.send(client, reply_to, await self._read(client, host, request))

        subscriptions = [
            await client.subscribe(subjects.relay(ANY), cb=on_progress),
            await client.subscribe(
                subjects.bundle(ANY), cb=on_read, pending_msgs_limit=_WAITING_READS
            ),
        ]
        try:
            await asyncio.Event().wait()
        finally:
            for subscription in subscriptions:
                with contextlib.suppress(*bus.BUS_ERRORS):
                    await subscription.unsubscribe()

    async def _read(self, client: Client, host: str, request: ReadBundle) -> BundleChunk | Refused:
        """One chunk of a bundle, if a job of the host has that bundle."""
        state, short = self._state(), request.digest[:12]
        job_ids = state.hosts[host].jobs if host in state.hosts else ()
        placed = (state.jobs[job_id].placed for job_id in job_ids)
        if not any((one.user, one.spec.bundle) == (request.user, request.digest) for one in placed):
            return Refused("conflict", f"no job of {host} has the bundle {short}")
        gone = f"the bundle {short} is not in the cluster's store; submit the job again"
        try:
            store = await client.jetstream().object_store(subjects.BUNDLE_BUCKET)
            info = await store.get_info(object_name(request.user, request.digest))
        except NotFoundError:
            return Refused("not_found", gone)
        chunks = f"{CHUNKS}.{info.nuid}"
        chunk = await next_stored(client, subjects.BUNDLE_STREAM, request.cursor, chunks)
        if chunk is None:
            return Refused("not_found", gone)
        return BundleChunk(chunk.data, chunk.sequence, info.size or 0)
