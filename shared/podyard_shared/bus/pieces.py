"""Carrying a message that is larger than the bus allows, as several *pieces*.

Each piece has a header that says which message it is of, and which piece of how many. A message
that fits has no such header. If a piece is lost, so is the message, as any may be.
"""

import logging
import secrets
from dataclasses import dataclass, field

from nats.aio.msg import Msg

from podyard_proto import limits

log = logging.getLogger(__name__)

_HEADER = "Podyard-Piece"


def split(data: bytes) -> list[tuple[bytes, dict[str, str] | None]]:
    """The payloads and headers to publish, in order."""
    size = limits.MESSAGE_BYTES
    if len(data) <= size:
        return [(data, None)]
    name, starts = secrets.token_hex(6), range(0, len(data), size)
    return [
        (data[start : start + size], {_HEADER: f"{name} {index} {len(starts)}"})
        for index, start in enumerate(starts)
    ]


@dataclass
class _Unfinished:
    name: str
    pieces: int = 0
    data: bytearray = field(default_factory=bytearray)


class Joiner:
    """Puts messages together again. It holds at most one unfinished message for each subject."""

    def __init__(self) -> None:
        self._unfinished: dict[str, _Unfinished] = {}

    def add(self, message: Msg) -> bytes | None:
        """The whole message, if this is all of it or its last piece."""
        subject = message.subject
        so_far = self._unfinished.pop(subject, None)
        if not message.headers or _HEADER not in message.headers:
            return message.data
        name, _, place = message.headers[_HEADER].partition(" ")
        index, _, count = place.partition(" ")
        if index == "0":
            so_far = _Unfinished(name)
        if so_far is None or (name, index) != (so_far.name, str(so_far.pieces)):
            return None
        so_far.pieces += 1
        so_far.data += message.data
        if len(so_far.data) > limits.PIECED_MESSAGE_BYTES:
            log.error("message too large", extra={"subject": subject})
        elif count == str(so_far.pieces):
            return bytes(so_far.data)
        else:
            self._unfinished[subject] = so_far
        return None
