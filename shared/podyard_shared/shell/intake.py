"""From messages on the bus to a core's inputs. Whatever is malformed stops here."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial

import msgspec
from nats.aio.client import Client
from nats.aio.msg import Msg

from podyard_proto import limits, subjects
from podyard_proto.base import Message
from podyard_proto.parsing import InvalidInput, suggest
from podyard_proto.replies import Refused
from podyard_shared import bus
from podyard_shared.bus.connection import INBOXES
from podyard_shared.bus.eventlog import LogWriter
from podyard_shared.bus.pieces import Joiner
from podyard_shared.shell import lease
from podyard_shared.shell.core import Command, Input, Report
from podyard_shared.shell.service import Handler, Service

log = logging.getLogger(__name__)

_HANDLERS_AT_ONCE = 64
_HANDLER_TIMEOUT_S = 60
_BUSY = Refused("unavailable", "the service is overloaded; try again")
_NO_LEASE = Refused("unavailable", "the service cannot confirm that it still leads")
MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def reply_address(message: Msg) -> str:
    """Where to answer a request; empty unless it names an inbox.

    The server checks no permission on a reply subject, so any other could be used to forge a
    message.
    """
    is_inbox = message.reply.startswith(INBOXES)
    return message.reply if is_inbox and len(message.reply) < limits.SUBJECT_CHARS else ""


class Intake:
    """A leader's subscriptions. It decodes each request and report, and passes on or refuses it.

    `enqueue` queues an input for the core, and returns whether there was room. `writer` tells
    whether the leader still has its lease, and whether the store takes what it writes.
    """

    def __init__(
        self, client: Client, service: Service, enqueue: Callable[[Input], bool], writer: LogWriter
    ) -> None:
        self._writer = writer
        self._client = client
        self._service = service
        self._enqueue = enqueue
        self._joiner = Joiner()
        self._answering: set[asyncio.Task[None]] = set()

    async def open(self) -> None:
        service = self._service
        if service.refuses_unknown_verbs:
            heard = [subjects.all_commands()]
        else:
            verbs = (*service.verbs, *service.handlers)
            heard = [subjects.command(subjects.ANY, verb) for verb in verbs]
        for subject in heard:
            await self._client.subscribe(subject, cb=self._on_command)
        for subject, kind in service.feeds.items():
            decoder = msgspec.json.Decoder(kind)
            await self._client.subscribe(subject, cb=partial(self._on_report, decoder))

    async def close(self) -> None:
        await bus.cancel(*self._answering)

    async def _on_report(self, decoder: msgspec.json.Decoder[Message], message: Msg) -> None:
        if (data := self._joiner.add(message)) is None:
            return
        try:
            self._enqueue(Report(message.subject.rpartition(".")[2], decoder.decode(data)))
        except MALFORMED as error:
            log.warning("bad report", extra={"subject": message.subject, "error": str(error)})

    async def _on_command(self, message: Msg) -> None:
        user, _, verb = message.subject.split(".", 3)[3].rpartition(".")
        owner = subjects.ANSWERED_BY.get(verb, self._service.name)
        if owner != self._service.name and user and "." not in user:
            return
        reply_to = reply_address(message)
        try:
            refusal = self._admit(subjects.token(user, "user name"), verb, message.data, reply_to)
        except InvalidInput as error:
            refusal = Refused("invalid", str(error))
        if refusal:
            log.info("refused", extra={"verb": verb[:80], "code": refusal.code})
            await self._reply(reply_to, refusal)

    def _admit(self, user: str, verb: str, data: bytes, reply_to: str) -> Refused | None:
        """Start on a request, or return the refusal that it gets."""
        handler = self._service.handlers.get(verb)
        kind = handler.request if handler else self._service.verbs.get(verb)
        if kind is None:
            known = [*self._service.verbs, *self._service.handlers, *subjects.ANSWERED_BY]
            raise InvalidInput(f"unknown verb {verb[:80]!r}; {suggest(verb, known)}")
        limit = handler.max_bytes if handler else limits.REQUEST_BYTES
        if len(data) > limit:
            why = f"the request is too large: {len(data)} bytes, and the limit is {limit}"
            return Refused("too_large", why)
        try:
            request = msgspec.json.decode(data or b"{}", type=kind)
        except MALFORMED as error:
            raise InvalidInput(f"cannot read the {verb} request: {str(error)[:500]}") from None
        if refusal := self._writer.refusal:
            why = f"NATS cannot store anything; its disk may be full: {refusal}"
            return Refused("unavailable", why)
        command = Command(user, request, reply_to)
        if handler is None and not self._service.needs_preparing(request):
            return None if self._enqueue(command) else _BUSY
        if len(self._answering) >= _HANDLERS_AT_ONCE:
            return _BUSY
        task = asyncio.create_task(self._answer(handler, command))
        self._answering.add(task)
        task.add_done_callback(self._answering.discard)
        return None

    async def _answer(self, handler: Handler | None, command: Command) -> None:
        """Prepare for a request, and then have its handler answer it, or else the core."""
        user, request, prepare = command.user, command.request, self._service.prepare
        try:
            async with asyncio.timeout(_HANDLER_TIMEOUT_S):
                if prepare and self._service.needs_preparing(request):
                    await prepare(self._client, user, request)
                if handler is None and self._enqueue(command):
                    return
                answer = await handler.answer(self._client, user, request) if handler else _BUSY
        except InvalidInput as error:
            answer = Refused("invalid", str(error))
        except Exception as error:
            log.exception("a handler failed", extra={"request": type(request).__name__})
            why = bus.describe(error) if isinstance(error, bus.BUS_ERRORS) else repr(error)
            answer = Refused("unavailable", f"the request failed: {why}")
        # A leader that has been replaced would answer from a state that is out of date.
        is_leader = await lease.is_held(self._writer)
        await self._reply(command.reply_to, answer if is_leader else _NO_LEASE)

    async def _reply(self, reply_to: str, answer: Message) -> None:
        if reply_to:
            await bus.send(self._client, reply_to, answer)
