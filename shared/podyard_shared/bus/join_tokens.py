"""Join tokens: making one, reading one, and joining a cluster with it.

A token is a key whose only right is to ask for a host's key, packed into one word with the
cluster's address, the authority to trust, and a checksum that catches a mistyped character.
"""

import asyncio
import base64
import contextlib
import secrets
import ssl
import time
import zlib
from collections.abc import AsyncIterator
from typing import NamedTuple, Self, TypeVar

import msgspec
import nkeys
from nats.aio.client import Client
from nats.errors import NoRespondersError

from podyard_proto import access
from podyard_proto.base import Message, Name
from podyard_proto.parsing import InvalidInput, parse
from podyard_proto.replies import Refused
from podyard_shared.bus import connection
from podyard_shared.bus.login import Login

Reply = TypeVar("Reply", bound=Message)

_PREFIX = "podyard1."
_CHECKSUM_BYTES = 4
#: A gatekeeper answers once every server has reloaded, and a reload can lose a request or a reply.
_ANSWER_S = 5.0
_PATIENCE_S = 60.0
_PAUSE_S = 0.2
_UNHEARD_TRIES = 3
_NO_GATEKEEPER = "no gatekeeper answers; run `podyard access serve` beside each NATS server"


class NoGatekeeper(connection.Unreachable):
    """The bus is there, but no gatekeeper runs beside any of its servers."""


class KeyPair(NamedTuple):
    """An nkey: its secret seed, and its public half."""

    seed: str
    public: str

    @classmethod
    def new(cls) -> Self:
        seed = nkeys.encode_seed(secrets.token_bytes(32), nkeys.PREFIX_BYTE_USER)
        return cls.from_seed(seed.decode())

    @classmethod
    def from_seed(cls, seed: str) -> Self:
        return cls(seed, nkeys.from_seed(seed.encode()).public_key.decode())


class Token(msgspec.Struct, frozen=True, array_like=True):
    """All that a machine needs in order to join. `text` is the form that people paste."""

    name: Name
    pod: Name
    expires_at: float
    url: str
    #: The authority's certificate, in DER form.
    authority: bytes
    seed: str

    def __repr__(self) -> str:
        return f"<token {self.name} for the pod {self.pod}>"

    @property
    def text(self) -> str:
        packed = msgspec.msgpack.encode(self)
        return _PREFIX + base64.urlsafe_b64encode(packed + _checksum(packed)).decode()

    @classmethod
    def parse(cls, text: str) -> Self:
        """Line breaks and quotes, as terminals and chats add them, do no harm."""
        word = "".join(text.split()).strip("'\"`")
        if not word.startswith(_PREFIX):
            raise InvalidInput("that is no token; `podyard access token POD` makes one")
        try:
            data = base64.urlsafe_b64decode(word.removeprefix(_PREFIX) + "==")
            packed, checksum = data[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
            if checksum != _checksum(packed):
                raise ValueError("wrong checksum")
            token = msgspec.msgpack.decode(packed, type=cls)
            token.login()
        except (ValueError, msgspec.DecodeError, ssl.SSLError):
            raise InvalidInput("the token is damaged or cut short; copy all of it") from None
        return token

    def login(self) -> Login:
        first, *others = self.url.removeprefix("tls://").split(",")
        servers = tuple(f"tls://{server}" for server in (first, *others))
        context = ssl.create_default_context(cadata=self.authority)
        return Login(servers, self.name, context, {"nkeys_seed_str": self.seed})


def _checksum(packed: bytes) -> bytes:
    return zlib.crc32(packed).to_bytes(_CHECKSUM_BYTES, "little")


async def make_token(client: Client, pod: str, hosts: int, valid_for_s: float) -> Token:
    """A token for that many hosts of a pod. `client` is an admin's or the provisioner's."""
    key = KeyPair.new()
    fields = {"key": key.public, "pod": pod, "hosts": hosts, "valid_for_s": valid_for_s}
    made = await ask(
        client, access.TOKEN_SUBJECT, parse(access.MakeToken, fields), access.TokenMade
    )
    authority = ssl.PEM_cert_to_DER_cert(made.authority)
    return Token(made.name, pod, made.expires_at, made.url, authority, key.seed)


async def release_pod(client: Client, pod: str) -> tuple[str, ...]:
    """Withdraw a pod's tokens and its hosts' keys. Returns their names."""
    request = access.ReleasePod(pod)
    return (await ask(client, access.RELEASE_SUBJECT, request, access.PodReleased)).names


async def join(token: Token, request: access.Join) -> access.Joined:
    """Raises `InvalidInput` if the token is used up, expired, or not for this pod or cluster."""
    async with _connected(token) as client:
        return await ask(client, access.join_subject(token.name), request, access.Joined)


async def ask(client: Client, subject: str, request: Message, reply: type[Reply]) -> Reply:
    """Ask any gatekeeper until one answers. Every request is safe to repeat.

    Raises `InvalidInput` for a refusal, and `Unreachable` for no answer.
    """
    deadline, unheard = time.monotonic() + _PATIENCE_S, 0
    while True:
        try:
            message = await client.request(subject, connection.encode(request), timeout=_ANSWER_S)
            answer: Reply | Refused = msgspec.json.decode(message.data, type=reply | Refused)
        except NoRespondersError:
            if (unheard := unheard + 1) == _UNHEARD_TRIES:
                raise NoGatekeeper(_NO_GATEKEEPER) from None
            answer = Refused("unavailable", _NO_GATEKEEPER)
        except connection.BUS_ERRORS as error:
            cause = connection.describe(error)
            answer = Refused("unavailable", f"the gatekeeper did not answer: {cause}")
        if not isinstance(answer, Refused):
            return answer
        if answer.code != "unavailable":
            raise InvalidInput(answer.message)
        if time.monotonic() > deadline:
            raise connection.Unreachable(answer.message)
        await asyncio.sleep(_PAUSE_S)


@contextlib.asynccontextmanager
async def _connected(token: Token) -> AsyncIterator[Client]:
    try:
        client = await connection.connect(token.login(), name="join")
    except connection.Unreachable as error:
        if "is not trusted" in str(error):
            raise InvalidInput(f"the token is not for the cluster at {token.url}") from None
        if "authorization violation" not in str(error):
            raise
        # The cluster's clock decides. This machine's only helps to say why.
        why = "has expired" if token.expires_at < time.time() else "was revoked"
        raise InvalidInput(f"the token {why}; `podyard access token` makes a new one") from None
    try:
        yield client
    finally:
        await connection.close(client)
