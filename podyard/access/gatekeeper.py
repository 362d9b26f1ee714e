"""The process beside each NATS server that keeps its accounts in step with the cluster's list.

The list lies in a stream, and any gatekeeper changes it with a conditional append. Each then
writes its own server's `accounts.conf` and reloads it. So the servers check every key by
themselves, and whoever has one connects whether or not anything of Podyard's is running.

NATS's auth callout would put a service in the way of each login: those that it spares cannot be
changed without a restart. Its operator mode would refuse the plain nkeys that clusters have.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js.api import StorageType
from nats.js.errors import APIError, NotFoundError

from podyard.access import admission
from podyard.access.reload import reload_server
from podyard.access.roles import GATEKEEPER, SYSTEM
from podyard.access.roster import Server, server_name, tag_of
from podyard.access.server_folder import ServerFolder
from podyard.access.server_metrics import ServerMetrics
from podyard_proto import access, subjects
from podyard_proto.access import AccessList
from podyard_proto.base import Message
from podyard_proto.parsing import InvalidInput
from podyard_proto.replies import Refused
from podyard_shared import bus
from podyard_shared.bus import streams
from podyard_shared.daemon import monitoring, process
from podyard_shared.shell.intake import MALFORMED, reply_address

log = logging.getLogger(__name__)

#: How often it looks for expired tokens, and for a change that it was not told of.
_POLL_S = 1.0
#: How long another gatekeeper has to reload, which is less than whoever asked waits.
_RELOAD_S = 4.0
#: A reload disturbs logins and JetStream's API for a moment, so the hosts of a pod share a few.
_BETWEEN_RELOADS_S = 0.5
_REQUESTS_AT_ONCE = 1024
_APPEND_TRIES = 50
_LOST_THE_RACE = (10071, 10164)

Answer = Callable[[Any, str], Awaitable[Message]]


def run(folder: Path, address: Server | None, http: str) -> int:
    """Serve until SIGTERM or SIGINT, and return the exit code."""
    gatekeeper = Gatekeeper(ServerFolder(folder), address)

    async def serve() -> None:
        await process.until_signalled(gatekeeper.serve(http))

    return process.main("gatekeeper", serve)


class Gatekeeper:
    """Answers the requests that change the access list, and puts it in force on one server."""

    def __init__(self, folder: ServerFolder, address: Server | None) -> None:
        """`address` is where this process reaches its server, if not where clients do."""
        seat = folder.read_seat()
        self._folder, self._number, self._roster = folder, seat.number, seat.roster
        self._server = address or seat.roster.servers[seat.number]
        self._copy = access.Sync(seat.roster.principals, seat.roster.revoked)
        #: The newest list that it knows, and the one that the server has loaded.
        self._listed = admission.merge(folder.read_list(), self._copy)
        self._loaded: AccessList | None = None
        self._reloaded_at = 0.0
        self._trouble = "starting"
        self._changing, self._reloading = asyncio.Lock(), asyncio.Lock()
        self._answering: set[asyncio.Task[None]] = set()
        self._client = Client()

    async def serve(self, http: str) -> None:
        metrics = ServerMetrics()
        registry = monitoring.new_registry(metrics.families)
        with contextlib.closing(await monitoring.serve(http, registry, lambda: self._trouble)):
            # The server may not yet know the gatekeeper's own key.
            while cause := await self._put_in_force():
                self._report(cause)
                await asyncio.sleep(_POLL_S)
            url = self._folder.url(self._server, GATEKEEPER)
            self._client = await bus.connect(
                url, name=GATEKEEPER, timeout=process.CONNECT_TIMEOUT_S
            )
            reading = asyncio.create_task(metrics.keep_reading(self._folder, self._server))
            try:
                await self._listen()
                while not self._client.is_closed:
                    self._report(await self._catch_up())
                    await asyncio.sleep(_POLL_S)
                raise bus.Unreachable("the server closed the connection")
            finally:
                await bus.cancel(reading, *self._answering)
                await bus.close(self._client)

    async def _listen(self) -> None:
        requests: list[tuple[str, type[Message], Answer]] = [
            (access.SYNC_SUBJECT, access.Sync, self._sync),
            (access.TOKEN_SUBJECT, access.MakeToken, self._make_token),
            (access.RELEASE_SUBJECT, access.ReleasePod, self._release_pod),
            (access.join_subject(subjects.ANY), access.Join, self._join),
        ]
        for subject, kind, answer in requests:
            callback = partial(self._on_request, kind, answer)
            await self._client.subscribe(subject, queue="gatekeepers", cb=callback)

        async def on_catch_up(message: Msg) -> None:
            if reply_to := reply_address(message):
                await self._client.publish(reply_to, (await self._catch_up()).encode())

        own_subject = access.catch_up_subject(server_name(self._number))
        await self._client.subscribe(own_subject, cb=on_catch_up)

    async def _on_request(self, kind: type[Message], answer: Answer, message: Msg) -> None:
        async def decide() -> Message:
            try:
                request = msgspec.json.decode(message.data, type=kind)
                return await answer(request, message.subject.rpartition(".")[2])
            except (InvalidInput, *MALFORMED) as error:
                log.info("refused", extra={"subject": message.subject, "why": str(error)[:300]})
                return Refused("invalid", str(error)[:1000])
            except bus.BUS_ERRORS as error:
                return Refused("unavailable", f"cannot store the change: {bus.describe(error)}")

        async def reply() -> None:
            await bus.send(self._client, reply_to, await decide())

        if not (reply_to := reply_address(message)):
            return
        if len(self._answering) >= _REQUESTS_AT_ONCE:
            busy = Refused("unavailable", "the gatekeeper is overloaded; try again")
            await bus.send(self._client, reply_to, busy)
            return
        self._answering.add(task := asyncio.create_task(reply()))
        task.add_done_callback(self._answering.discard)

    async def _sync(self, request: access.Sync, _: str) -> Message:
        listed = await self._change(lambda listed: admission.merge(listed, request))
        return access.Synced(listed, await self._spread())

    async def _make_token(self, request: access.MakeToken, _: str) -> Message:
        listed = await self._change(lambda old: admission.make_token(old, request, time.time()))
        await self._spread()
        name = admission.token_name(request.key)
        allowance = listed.principals[name].allowance
        assert allowance
        return access.TokenMade(
            name, allowance.expires_at, self._roster.url, self._folder.authority()
        )

    async def _release_pod(self, request: access.ReleasePod, _: str) -> Message:
        before = await self._change(lambda listed: listed)
        await self._change(lambda listed: admission.release_pod(listed, request.pod))
        await self._spread()
        names = (name for name, one in before.principals.items() if one.pod == request.pod)
        return access.PodReleased(tuple(names))

    async def _join(self, request: access.Join, token: str) -> Message:
        listed = await self._change(lambda old: admission.join(old, token, request, time.time()))
        await self._spread()
        name = admission.holder_of(listed, request.key)
        assert name
        return access.Joined(name, str(listed.principals[name].pod))

    async def _change(self, rule: Callable[[AccessList], AccessList]) -> AccessList:
        """Apply a rule to the newest list, and store the result unless another came first."""
        async with self._changing:
            for _ in range(_APPEND_TRIES):
                sequence, stored = await self._read()
                # A stream that was lost, or made anew, is filled again from the gatekeepers' lists.
                is_current = stored.revision >= self._listed.revision
                newest = stored if is_current else self._listed
                if (listed := rule(admission.merge(newest, self._copy))) != stored:
                    listed = replace(listed, revision=newest.revision + 1)
                    if not await self._append(listed, sequence):
                        continue
                    _log_change(newest, listed)
                self._listed, self._copy = listed, access.Sync({})
                return listed
        raise TimeoutError("other gatekeepers kept changing the list")

    async def _read(self) -> tuple[int, AccessList]:
        js = self._client.jetstream(timeout=streams.TIMEOUT_S)
        try:
            await js.stream_info(access.LIST_STREAM)
        except NotFoundError:
            await js.add_stream(
                name=access.LIST_STREAM,
                subjects=[access.LIST_SUBJECT],
                storage=StorageType.FILE,
                num_replicas=len(self._roster.servers),
                max_msgs=1,
            )
        found = await streams.last_stored(self._client, access.LIST_STREAM, access.LIST_SUBJECT)
        if found is None:
            return 0, AccessList(0, {})
        return found.sequence, msgspec.json.decode(found.data, type=AccessList)

    async def _append(self, listed: AccessList, after: int) -> bool:
        headers = {"Nats-Expected-Last-Sequence": str(after)}
        try:
            js = self._client.jetstream()
            await js.publish(access.LIST_SUBJECT, bus.encode(listed), headers=headers)
        except APIError as error:
            if error.err_code in _LOST_THE_RACE:
                return False
            raise
        return True

    async def _spread(self) -> dict[str, str]:
        """Have every server take up the list. Returns, by address, why one has not."""

        async def ask(number: int) -> str:
            if number == self._number:
                return await self._put_in_force()
            try:
                subject = access.catch_up_subject(server_name(number))
                return (await self._client.request(subject, timeout=_RELOAD_S)).data.decode()
            except bus.BUS_ERRORS:
                return "its gatekeeper does not answer, and takes the change up when it is back"

        servers = self._roster.servers
        causes = await asyncio.gather(*map(ask, range(len(servers))))
        return {servers[n].address(): cause for n, cause in enumerate(causes) if cause}

    async def _catch_up(self) -> str:
        """Put the newest list in force. Returns why that failed, or nothing."""
        try:
            await self._change(lambda listed: admission.expire(listed, time.time()))
        except bus.BUS_ERRORS as error:
            return f"cannot read the access list: {bus.describe(error)}"
        return await self._put_in_force()

    async def _put_in_force(self) -> str:
        wanted = self._listed
        async with self._reloading:
            if (loaded := self._loaded) and (loaded == wanted or loaded.revision > wanted.revision):
                return ""
            await asyncio.sleep(self._reloaded_at + _BETWEEN_RELOADS_S - time.monotonic())
            async with self._changing:
                listed, url = self._listed, self._folder.url(self._server, SYSTEM)
                try:
                    await asyncio.to_thread(self._folder.write_list, listed)
                except OSError as error:
                    return f"cannot write to {self._folder.path}: {error.strerror}"
                cause = await reload_server(url, tag_of(listed.principals), self._folder.path)
            self._loaded, self._reloaded_at = None if cause else listed, time.monotonic()
            return cause

    def _report(self, trouble: str) -> None:
        if trouble and trouble != self._trouble:
            log.warning(trouble)
        self._trouble = trouble


def _log_change(before: AccessList, after: AccessList) -> None:
    old, new = before.principals.keys(), after.principals.keys()
    extra = {"revision": after.revision, "added": sorted(new - old), "removed": sorted(old - new)}
    log.info("changed the access list", extra=extra)
