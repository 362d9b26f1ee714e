"""How a control service describes itself to the shell."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from nats.aio.client import Client
from prometheus_client import Metric

from podyard_proto import limits, subjects
from podyard_proto.base import Message
from podyard_shared.settings.cluster import ClusterSettings
from podyard_shared.shell.core import Core, Input


@dataclass(frozen=True)
class Handler:
    """A verb that is answered beside the core, because it needs I/O and changes no state."""

    request: type[Message]
    #: Takes the connection, the user and the request. `InvalidInput` becomes a refusal.
    answer: Callable[[Client, str, Any], Awaitable[Message]]
    max_bytes: int = limits.REQUEST_BYTES


@dataclass(frozen=True)
class Service:
    """A control service as the shell sees it: its core, what it hears, and its hooks."""

    name: subjects.Service
    core: Core
    #: The other services whose events it is given.
    follows: tuple[subjects.Service, ...]
    #: The verbs that reach the core as a `Command`.
    verbs: Mapping[str, type[Message]] = field(default_factory=dict)
    handlers: Mapping[str, Handler] = field(default_factory=dict)
    #: Whether a request needs I/O before it can be answered, and what does that I/O, given the
    #: connection, the user and the request.
    needs_preparing: Callable[[Message], bool] = field(default=lambda _: False)
    prepare: Callable[[Client, str, Message], Awaitable[None]] | None = None
    #: The subjects that reach the core as a `Report`.
    feeds: Mapping[str, type[Message]] = field(default_factory=dict)
    #: Reads the core for a scrape, between turns.
    metrics: Callable[[], Iterable[Metric]] = tuple
    #: What Prometheus should scrape, served at /targets.
    targets: Callable[[], list[object]] | None = None
    #: Runs beside the turns for as long as the service leads, and may hand the core inputs.
    background: Callable[[Client, Callable[[Input], None]], Awaitable[None]] | None = None
    #: Starts on one of a stored turn's orders, and returns at once.
    carry_out: Callable[[Any], None] = field(default=lambda _: None)
    #: Called on the leader now and then, to drop stored data that is past its retention.
    upkeep: Callable[[Client, ClusterSettings], Awaitable[None]] | None = None
    #: The core's durable state, as one value that msgspec can turn into JSON and back.
    state: Callable[[], object] | None = None
    #: The same service with a new core, made from such a state or, given `None`, from nothing.
    rebuild: Callable[[Any], "Service"] | None = None
    #: Whether it hears every command, so that a verb that no service knows gets a refusal and not
    #: silence. One service of a cluster sets this.
    refuses_unknown_verbs: bool = False
    #: Whether it keeps the streams' limits and replicas in line with its settings. Only one service
    #: sets this, so that config files that differ do not undo each other.
    adjusts_streams: bool = False
