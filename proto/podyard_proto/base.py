"""The base of every message, and the constrained types that messages are made of."""

from typing import Annotated

from msgspec import Meta, Struct

# `$` alone would let a trailing newline through.
NAME_PATTERN = r"^[A-Za-z0-9_-]{1,63}$(?!\n)"
NAME_RULE = "1 to 63 letters, digits, '-' or '_'"

#: Safe as one token of a subject, as a file name and as a metric label.
Name = Annotated[str, Meta(pattern=NAME_PATTERN, description=NAME_RULE)]
#: A duration. People may write it as text, such as "1h30m"; see `parsing`.
Seconds = Annotated[float, Meta(ge=0, le=1e10, extra={"unit": "seconds"})]
PositiveSeconds = Annotated[float, Meta(gt=0, le=1e10, extra={"unit": "seconds"})]
#: A size. People may write it as text, such as "512MB".
Gigabytes = Annotated[float, Meta(ge=0, le=1e9, extra={"unit": "gigabytes"})]
Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Digest = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}$(?!\n)", description="a SHA-256 in hex")]
Path = Annotated[str, Meta(pattern=r"^[^\x00]{1,4096}$", description="a path or URL")]


class Value(Struct, frozen=True):
    """A part of a message."""


class Message(Struct, frozen=True, tag=True, tag_field="type"):
    """Anything that is sent or stored on its own. Its class name is its `type`."""
