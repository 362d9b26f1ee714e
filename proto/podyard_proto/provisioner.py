"""The events in the provisioner's log."""

from typing import Any, Literal

from podyard_proto.base import Message, Name
from podyard_proto.layout import HostMapped

#: Why a pod leaves. A `refused` pod was never made; a `broken` one was, and is still paid for.
LeaveCause = Literal["unneeded", "refused", "preempted", "broken"]


class OwnerChosen(Message, frozen=True):
    """The label on every pod of this cluster. No pod without it is ever deleted."""

    owner: Name


class PodRequested(Message, frozen=True):
    """A pod's name, which is stored before any provider hears of it."""

    pod: Name
    source: Name
    zone: str
    #: The source's settings, by which the pod can be given back even if they leave the config file.
    settings: dict[str, Any]
    reason: str
    time: float
    #: The pod was not asked for now: it was found, with this cluster's label.
    found: bool = False


class PodAccepted(Message, frozen=True):
    """The provider has taken the request, which is not repeated from here on."""

    pod: Name
    time: float


class PodJoining(Message, frozen=True):
    """The pod's machines exist, and are paid for."""

    pod: Name
    reason: str
    time: float


class PodReady(Message, frozen=True):
    pod: Name
    #: One of its hosts. The source's next pods are expected to be like it.
    sample: HostMapped
    reason: str
    time: float


class PodLoaded(Message, frozen=True):
    """Jobs hold this part of the pod's devices, from 0 to 1."""

    pod: Name
    load: float
    time: float


class PodLeaving(Message, frozen=True):
    """The pod is drained, and deleted once no job holds any of it."""

    pod: Name
    cause: LeaveCause
    reason: str
    time: float


class PodReturned(Message, frozen=True):
    """The provider's list no longer has the pod."""

    pod: Name
    reason: str
    time: float


class ZoneBlocked(Message, frozen=True):
    """The source asks this zone for nothing until then, or until a pod there becomes ready."""

    source: Name
    zone: str
    until: float
    reason: str
    time: float


Event = (
    OwnerChosen
    | PodRequested
    | PodAccepted
    | PodJoining
    | PodReady
    | PodLoaded
    | PodLeaving
    | PodReturned
    | ZoneBlocked
)
