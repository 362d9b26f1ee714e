"""What a control service's core is, and what passes between it and the shell.

A core does no I/O, reads no clock and draws no unseeded random number. Its durable state changes
only in `apply`. `decide` applies each event as it emits it, so that later decisions of the same
turn see it; if the turn cannot be stored, the shell drops the core and builds another.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from podyard_proto.base import Message
from podyard_shared.settings.cluster import ClusterSettings


@dataclass(frozen=True, slots=True)
class Command:
    """A user's request. `user` comes from the subject, never from the body."""

    user: str
    request: Message
    reply_to: str = ""


@dataclass(frozen=True, slots=True)
class Report:
    """A message that is never stored, such as a heartbeat. `source` ends its subject."""

    source: str
    body: Message


@dataclass(frozen=True, slots=True)
class Absent:
    """Nobody listens on a subject that the core asked to have probed."""

    subject: str


@dataclass(frozen=True, slots=True)
class Reconnected:
    """The service has just joined the bus, or was cut off and may have missed reports."""


@dataclass(frozen=True, slots=True)
class Configured:
    """The cluster's settings: first in the first turn, and again whenever their file changes."""

    settings: ClusterSettings


#: A bare `Message` is an event from a log that the service follows. A service that restarts is
#: given again those that it read after its last stored turn, and no others.
Input = Command | Report | Absent | Reconnected | Configured | Message


@dataclass(slots=True)
class Turn:
    """A core's decisions. The shell stores the events, and only then does the rest."""

    events: list[Message] = field(default_factory=list)
    sends: list[tuple[str, Message]] = field(default_factory=list)
    probes: list[str] = field(default_factory=list)
    #: Calls to the outside world, for the service's `carry_out`.
    orders: list[Message] = field(default_factory=list)

    def reply(self, command: Command, answer: Message) -> None:
        if command.reply_to:
            self.sends.append((command.reply_to, answer))


class Core(Protocol):
    """A control service's decisions, as a state machine with no I/O and no clock."""

    def apply(self, event: Any) -> None:
        """Change the state by one event of the service's own log."""

    def decide(self, messages: Sequence[Input], now: float) -> Turn:
        """Take one turn. While the bus is up it is called ten times a second, or more."""
