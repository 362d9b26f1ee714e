"""The layout service's verbs."""

from podyard_proto.base import Count, Message, Name, Value
from podyard_proto.inventory import Geometry, Heat, HostInfo
from podyard_proto.states import HostState


class GetMap(Message, frozen=True):
    """Answered by a `MapPage`, by pod and host name, a page at a time."""

    cursor: Count = 0


class Holder(Value, frozen=True):
    """Only its owner and the admin are told a job's name and user; others read "other"."""

    job_id: Name
    name: Name
    user: Name
    chips: tuple[Count, ...]
    percent: int
    #: The job has lost the chips, and its host has yet to confirm them free.
    releasing: bool
    rank: Count | None = None
    #: Given once for a job, with its rank 0.
    geometry: Geometry | None = None


class MappedHost(Value, frozen=True):
    info: HostInfo
    state: HostState
    usable: bool
    reason: str
    heat: Heat
    celsius: float | None
    holders: tuple[Holder, ...]


class PodStatistics(Value, frozen=True):
    """Of a pod's hosts of one kind. `total` is `active` + `free` + `unusable`, in devices."""

    pod: Name
    kind: str
    topology: str | None
    total: Count
    active: Count
    free: Count
    unusable: Count
    #: The most devices that one job could be given now, and on a TPU, their shape.
    largest_free_devices: Count
    largest_free_slice: str | None
    #: From 0 to 1: how far that falls short of what the free devices would allow, if adjacent.
    fragmentation: float


class MapPage(Message, frozen=True):
    #: Of the pods that begin on this page.
    pods: tuple[PodStatistics, ...]
    hosts: tuple[MappedHost, ...]
    cursor: Count | None = None
