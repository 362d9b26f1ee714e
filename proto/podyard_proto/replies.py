"""The replies that any verb may give."""

from typing import Literal

from podyard_proto.base import Message

#: `invalid` and `too_large` are bad input; the rest are requests that failed.
RefusalCode = Literal["invalid", "too_large", "not_found", "conflict", "limit", "unavailable"]


class Refused(Message, frozen=True):
    code: RefusalCode
    message: str
