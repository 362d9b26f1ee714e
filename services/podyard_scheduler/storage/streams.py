"""Reading a stream with no consumer, so that a reader leaves no state on the server."""

from typing import NamedTuple

import msgspec
from nats.aio.client import Client
from nats.js.errors import APIError

#: A page ends after this many stored messages, so that no request takes long.
PAGE_MESSAGES = 500
NO_MESSAGE = 10037


class Stored(NamedTuple):
    sequence: int
    data: bytes


class _Message(msgspec.Struct):
    seq: int
    data: bytes = b""


class _Error(msgspec.Struct):
    code: int = 0
    err_code: int = 0
    description: str = ""


class _Answer(msgspec.Struct):
    message: _Message | None = None
    error: _Error = msgspec.field(default_factory=_Error)


async def read_next(client: Client, stream: str, subject: str, after: int) -> Stored | None:
    """nats-py offers this only for streams with direct gets, which may answer from stale copies."""
    request = msgspec.json.encode({"seq": after + 1, "next_by_subj": subject})
    reply = await client.request(f"$JS.API.STREAM.MSG.GET.{stream}", request, timeout=5)
    answer = msgspec.json.decode(reply.data, type=_Answer)
    if answer.message:
        return Stored(answer.message.seq, answer.message.data)
    if answer.error.err_code == NO_MESSAGE:
        return None
    raise APIError(**msgspec.structs.asdict(answer.error))
