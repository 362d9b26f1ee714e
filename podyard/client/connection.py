"""Requests that outlast a service's restart."""

import asyncio
import time
from typing import Self, TypeVar

import msgspec
from nats.aio.client import Client as Bus
from nats.errors import NoRespondersError

from podyard.client.address import require_url, user_of
from podyard.errors import PodyardError
from podyard_proto import limits, subjects
from podyard_proto.base import Message
from podyard_proto.parsing import InvalidInput, format_duration, parse_duration
from podyard_shared import bus
from podyard_shared.bus.login import Login

M = TypeVar("M", bound=Message)

CONNECT_TIMEOUT_S = 5.0


class _Reply(msgspec.Struct):
    """Enough of any reply to tell a refusal, even one with a code from a newer release."""

    type: str = ""
    code: object = None
    message: object = None


class Connection:
    """One user's connection to a cluster. It repeats each request until a service answers."""

    def __init__(
        self, url: str | None = None, *, user: str | None = None, timeout: float | str = 30.0
    ) -> None:
        """`timeout` is how long a request is repeated while nobody answers it."""
        self._login = Login.read(require_url(url))
        self.user = subjects.token(user or user_of(self._login), "user name")
        self.timeout = parse_duration(timeout)
        self._bus: Bus | None = None
        self._connecting = asyncio.Lock()
        #: The requests that wait for a reply, and their subjects.
        self._asking: dict[asyncio.Timeout, str] = {}

    async def __aenter__(self) -> Self:
        await self.bus()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def bus(self) -> Bus:
        """The NATS connection, which is made on first use."""
        async with self._connecting:
            if self._bus is None or self._bus.is_closed:
                patience = min(self.timeout, CONNECT_TIMEOUT_S)
                try:
                    self._bus = await bus.connect(
                        self._login,
                        name="client",
                        user=self.user,
                        timeout=patience,
                        on_denied=self._on_denied,
                    )
                except bus.Unreachable as error:
                    raise PodyardError(str(error), "unreachable") from None
            return self._bus

    async def close(self) -> None:
        if self._bus:
            await bus.close(self._bus)
            self._bus = None

    async def request(
        self,
        verb: str,
        message: Message,
        reply_type: type[M],
        timeout: float | None = None,
        *,
        user: str | None = None,
    ) -> M:
        """Ask until a service answers. A refusal raises `InvalidInput` or `PodyardError`."""
        subject = subjects.command(user or self.user, verb)
        data = bus.encode(message)
        most = limits.MESSAGE_BYTES if verb == "upload" else limits.REQUEST_BYTES
        if len(data) > most:
            raise InvalidInput(f"the request is too large: {len(data):,} bytes, of {most:,}")

        timeout = self.timeout if timeout is None else timeout
        deadline = time.monotonic() + timeout
        service = subjects.ANSWERED_BY.get(verb, "scheduler")
        trouble = silence = f"the {service} service is silent"
        patience = 1.0
        while True:
            client = await self.bus()
            left = max(deadline - time.monotonic(), 0.1)
            try:
                if client.is_connected:
                    reply = await self._ask(client, subject, data, min(patience, left))
                    return _decode(reply, reply_type)
                trouble = f"the connection to {self._login} is lost"
            except PodyardError as error:
                if error.code != "unavailable":
                    raise
                trouble = str(error)
            except NoRespondersError:
                trouble = f"the {service} service is not running"
            except bus.BUS_ERRORS:
                if left >= patience:  # A try that the deadline cut short must not hide a cause.
                    trouble = silence
                patience = min(patience * 2, 8.0)
            if time.monotonic() >= deadline:
                if refusal := bus.refusal_of(client, self._login):
                    raise PodyardError(f"cannot connect to {self._login}: {refusal}", "forbidden")
                raise PodyardError(f"no answer to {verb} in {format_duration(timeout)}: {trouble}")
            await asyncio.sleep(0.1)

    async def _ask(self, client: Bus, subject: str, data: bytes, timeout: float) -> bytes:
        denial = asyncio.timeout(None)
        try:
            async with denial:
                self._asking[denial] = subject.lower()
                return (await client.request(subject, data, timeout=timeout)).data
        except TimeoutError:
            if not denial.expired():
                raise
            verb = subject.rpartition(".")[2]
            why = f"these credentials may not act as {self.user!r}"
            if verb in subjects.ADMIN_VERBS:
                why = f"only an admin may {verb} a host"
            raise PodyardError(why, "forbidden") from None
        finally:
            self._asking.pop(denial, None)

    def _on_denied(self, subject: str) -> None:
        """End the wait of each request that the server refused, since no reply will come."""
        for denial, asked in self._asking.items():
            if asked == subject and not denial.expired():
                denial.reschedule(0)


def _decode(data: bytes, reply_type: type[M]) -> M:
    try:
        reply = msgspec.json.decode(data, type=_Reply)
        if reply.type != "Refused":
            return msgspec.json.decode(data, type=reply_type)
    except msgspec.DecodeError as error:
        raise PodyardError(f"the reply cannot be read: {error}", "unreadable") from None
    if reply.code in ("invalid", "too_large"):
        raise InvalidInput(reply.message)
    raise PodyardError(str(reply.message), str(reply.code))
