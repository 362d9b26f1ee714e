"""Connecting to NATS, with nats-py's surprises dealt with in one place."""

import asyncio
import collections
import contextlib
import logging
import re
import ssl
from collections.abc import Awaitable, Callable

import msgspec
from nats.aio.client import Client
from nats.errors import Error as NatsError

from podyard_proto import limits, subjects
from podyard_proto.base import Message
from podyard_proto.hosts import Desired, Heartbeat
from podyard_proto.replies import Refused
from podyard_shared.bus import nats_internals, pieces
from podyard_shared.bus.login import Login
from podyard_shared.bus.login import redact as redact

log = logging.getLogger(__name__)
log.addHandler(logging.NullHandler())  # A client reports trouble in its own way.
# asyncio logs a harmless warning about nats-py whenever a TLS connection ends.
logging.getLogger("asyncio").addFilter(lambda record: "eof_received()" not in str(record.msg))
encode = msgspec.json.Encoder().encode

#: Everything that a call to the bus may raise while the bus is in trouble.
BUS_ERRORS = (NatsError, TimeoutError, OSError)
#: How the subject of any reply begins.
INBOXES = ("_INBOX.", "_R_.")

_DENIED = re.compile(r'permissions violation for publish to "(.*?)"')
_REFUSED = "authorization violation"
#: A server that reloads its accounts refuses whoever is logging in at that moment, by mistake.
_REFUSALS = 3
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")


class Unreachable(ConnectionError):
    """The bus is not there, or does not let us in."""


async def connect(
    url: str | Login,
    *,
    name: str,
    user: str | None = None,
    timeout: float = 10.0,
    on_reconnect: Callable[[], None] | None = None,
    on_close: Callable[[], None] | None = None,
    on_denied: Callable[[str], None] | None = None,
) -> Client:
    """Connect within `timeout`; after that, reconnect for ever. `user` picks the inbox prefix.

    `on_denied` is given each subject, in lower case, that the server refused to publish on.
    """
    login = url if isinstance(url, Login) else Login.read(url)
    client = Client()
    last_error = "no answer"
    connected = False
    refusals: list[str] = []
    #: An outage repeats a few errors several times a second, so each is logged only once.
    logged: collections.deque[str] = collections.deque(maxlen=8)
    denied = asyncio.Event()

    async def on_error(error: Exception) -> None:
        nonlocal last_error
        text = _explain(error, login)
        if connected and not client.is_closed and text not in logged:
            logged.append(text)
            log.warning("bus error", extra={"error": text})
        last_error = text
        if on_denied and (found := _DENIED.search(text)):
            on_denied(found[1])
        if not connected and (_REFUSED in text or isinstance(error, ssl.SSLError)):
            refusals.append(text)
            # One of several servers may only be late to reload.
            tries = 1 if isinstance(error, ssl.SSLError) else _REFUSALS
            if len(refusals) >= tries * len(login.servers):
                denied.set()

    def reconnected() -> None:
        logged.clear()
        if on_reconnect:
            on_reconnect()

    attempt = asyncio.create_task(
        client.connect(
            list(login.servers),
            name=name,
            inbox_prefix=subjects.inbox(user or login.user or name),
            max_reconnect_attempts=-1,
            reconnect_time_wait=0.2,  # type: ignore[arg-type]
            connect_timeout=2,
            ping_interval=2,
            max_outstanding_pings=3,
            tls=login.tls,
            # TLS comes first, so nothing is sent in plain text, even at a reconnect.
            tls_handshake_first=login.tls is not None,
            error_cb=on_error,
            reconnected_cb=_as_async(reconnected),
            closed_cb=_as_async(on_close),
            **login.secrets,
        )
    )
    # With endless reconnects nats-py would retry a wrong password for ever too.
    refusal = asyncio.create_task(denied.wait())
    try:
        await asyncio.wait([attempt, refusal], timeout=timeout, return_when="FIRST_COMPLETED")
        connected = attempt.done() and attempt.exception() is None
    finally:
        refusal.cancel()
        if not connected:
            await cancel(attempt)
            await close(client)
    if not connected:
        raise Unreachable(f"cannot connect to {login}: {(refusals or [last_error])[0]}")
    return client


def refusal_of(client: Client, login: Login) -> str | None:
    """Why a client that has lost its connection is not let in again; `None` in a mere outage."""
    error = client.last_error
    if client.is_connected or error is None or _REFUSED not in describe(error).lower():
        return None
    return _explain(error, login)


def describe(error: Exception) -> str:
    """An error as text. A timeout has none, and the `repr` of a refusal leaves out its reason."""
    return str(error) or type(error).__name__


def _explain(error: Exception, login: Login) -> str:
    text = describe(error)
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"its certificate is not trusted ({error.verify_message}); "
            "PODYARD_TLS_CA names the authority to trust"
        )
    if isinstance(error, ssl.SSLError) and error.reason in _NOT_TLS:
        return "it does not begin with TLS; the server needs `tls { handshake_first: true }`"
    if _REFUSED in text.lower():
        cause = "the credentials are wrong or revoked" if login.secrets else "set PODYARD_CREDS"
        return f"{_REFUSED}: {cause}"
    if isinstance(error, TimeoutError):
        return "no answer" if login.tls else "no answer; if it uses TLS, the URL must say tls://"
    return text


async def send(client: Client, subject: str, message: Message) -> bool:
    """Publish if possible. Nothing is buffered in an outage, since it would arrive stale.

    A message that is too large is logged, and whoever waits for it as a reply is told so.
    """
    data = encode(message)
    may_split = isinstance(message, Desired | Heartbeat)
    most = limits.PIECED_MESSAGE_BYTES if may_split else limits.MESSAGE_BYTES
    if len(data) > most:
        log.error("message too large", extra={"subject": subject, "bytes": len(data)})
        if subject.startswith(INBOXES):
            why = f"the reply is too large: {len(data):,} bytes, of {most:,}"
            await send(client, subject, Refused("limit", why))
        return False
    if not client.is_connected:
        return False
    try:
        for piece, headers in pieces.split(data):
            await client.publish(subject, piece, headers=headers)
    except BUS_ERRORS:
        return False
    return True


async def flush(client: Client) -> None:
    """Wait until the server has all that was sent.

    It takes two pings, because nats-py's first one overtakes what is still in its buffer.
    """
    await client.flush()
    await client.flush()


async def close(client: Client) -> None:
    # nats-py cancels this task only once. If it swallows that, it keeps the process from exiting.
    if reconnection := nats_internals.reconnection(client):
        await cancel(reconnection)
    with contextlib.suppress(*BUS_ERRORS, AttributeError):
        async with asyncio.timeout(2):
            await client.close()


async def cancel(*tasks: asyncio.Task[object]) -> None:
    """Cancel and wait. nats-py can swallow a cancellation, so it is repeated."""
    for _ in range(100):
        if not (running := [task for task in tasks if task.cancel()]):
            break
        await asyncio.wait(running, timeout=0.05)
    for task in tasks:
        if task.done() and not task.cancelled():
            task.exception()  # Marks it as seen.


def _as_async(callback: Callable[[], None] | None) -> Callable[[], Awaitable[None]]:
    async def call() -> None:
        if callback:
            callback()

    return call
