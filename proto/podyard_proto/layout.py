"""The events in the layout service's log."""

from podyard_proto.base import Message, Name, Positive
from podyard_proto.inventory import Geometry, HostInfo, Share
from podyard_proto.job import JobSpec
from podyard_proto.scheduler import RevokeCause


class HostMapped(Message, frozen=True):
    """A host is new on the map, or has changed. Jobs must leave one that is not usable."""

    info: HostInfo
    usable: bool
    reason: str


class Placed(Message, frozen=True):
    """An allocation is in the ledger. What the job held beyond it is now releasing."""

    job_id: Name
    allocation: Positive
    user: Name
    spec: JobSpec
    #: In rank order.
    shares: tuple[Share, ...]
    min_workers: Positive
    reason: str
    sizes: tuple[int, ...] = ()
    geometry: Geometry = Geometry()


class PlacementRefused(Message, frozen=True):
    """The allocation changed nothing: the job holds what it held before."""

    job_id: Name
    allocation: Positive
    reason: str


class Withdrawn(Message, frozen=True):
    """The answer to every `Revoked`. All that the job held is now releasing."""

    job_id: Name
    allocation: Positive
    cause: RevokeCause
    reason: str


class Released(Message, frozen=True):
    """On this host, the job holds nothing that `allocation` or an earlier one took from it."""

    job_id: Name
    host: Name
    allocation: Positive


Event = HostMapped | Placed | PlacementRefused | Withdrawn | Released
