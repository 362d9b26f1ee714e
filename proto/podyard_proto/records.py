"""What a control service stores: the records of its log, and snapshots of its state."""

from collections.abc import Iterable
from typing import Any, TypeVar, get_args

import msgspec

from podyard_proto import layout, membership, provisioner, scheduler
from podyard_proto.base import Message, Value
from podyard_proto.subjects import Service

T = TypeVar("T")

#: Raise it for any change that an earlier release would misread, and add a fixture to the tests.
FORMAT = 1

EVENTS: dict[Service, Any] = {
    "scheduler": scheduler.Event,
    "layout": layout.Event,
    "membership": membership.Event,
    "provisioner": provisioner.Event,
}


class Record(Message, frozen=True):
    """One turn of a service. A large turn has several parts, and counts only with its last."""

    format: int
    time: float
    #: The run of the service that wrote it.
    writer: str
    #: The last sequence that the service had read in each other log.
    cursors: dict[str, int]
    events: list[msgspec.Raw]
    part: int = 0
    parts: int = 1


class StateHead(Message, frozen=True):
    """A snapshot of a service's state, as zlib-compressed JSON. It counts once this is stored."""

    format: int
    time: float
    #: The last record of the service's own log that it includes, and of each other log.
    sequence: int
    cursors: dict[str, int]
    #: Where its pieces are in the stream, in order.
    chunks: tuple[int, ...] = ()


class UnreadableLog(Exception):
    """Stored data is damaged, or of a newer format. It is left untouched."""


class _Format(Value, frozen=True):
    format: int


class _Tag(Value, frozen=True):
    type: str


def decode_stored(data: bytes, kind: type[T], where: str) -> T:
    """Read anything that has a `format` field, looking at that field first."""
    try:
        found = msgspec.json.decode(data, type=_Format).format
        if found > FORMAT:
            raise UnreadableLog(f"{where} has format {found}; this Podyard reads up to {FORMAT}")
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UnreadableLog(f"{where} is damaged: {error}") from None


def decode_record(data: bytes, where: str) -> Record:
    return decode_stored(data, Record, where)


class EventDecoder:
    """Decodes one service's events, passing over the types that this release does not know."""

    def __init__(self, service: Service) -> None:
        self._decode = msgspec.json.Decoder(EVENTS[service]).decode
        self._known = {kind.__name__ for kind in get_args(EVENTS[service])}

    def __call__(self, events: Iterable[msgspec.Raw], where: str) -> list[Message]:
        decoded = []
        for raw in events:
            try:
                decoded.append(self._decode(raw))
            except msgspec.ValidationError as error:
                if self._is_known(raw):
                    raise UnreadableLog(f"{where} is damaged: {error}") from None
        return decoded

    def _is_known(self, raw: msgspec.Raw) -> bool:
        try:
            return msgspec.json.decode(raw, type=_Tag).type in self._known
        except msgspec.ValidationError:
            return True
