"""The events in the layout service's log."""

from podyard_proto.base import Message, Name, Positive, Value
from podyard_proto.inventory import Geometry, Heat, HostInfo, Share
from podyard_proto.job import JobSpec
from podyard_proto.scheduler import RevokeCause
from podyard_proto.states import HostState


class HostMapped(Message, frozen=True, omit_defaults=True):
    """A host is new on the map, or has changed. Only a usable host takes new jobs."""

    info: HostInfo
    usable: bool
    reason: str
    #: Membership's word on it, and its executor's where the topology file amends that.
    state: HostState = "ready"
    reported: HostInfo | None = None
    #: Of its zone.
    heat: Heat = "unknown"
    celsius: float | None = None
    #: Its pod's rules: a box starts at a multiple of its own sides; no slice but the whole pod.
    aligned: bool = True
    whole_pod_only: bool = False
    #: Why it is cordoned, if it is.
    cordon: str = ""
    #: Jobs must leave a host that is not usable, unless this says that only the cordon bars it.
    keeps_jobs: bool = False
    #: The pod is `whole_pod_only` just because no setting says whether its parts work.
    parts_untested: bool = False


class HostUnmapped(Message, frozen=True):
    """Membership has forgotten a host that was lost long ago. If it joins again, it is new."""

    host: Name


class ZoneChanged(Message, frozen=True):
    """A zone's heat has changed, or its temperature by several degrees."""

    zone: Name
    heat: Heat
    celsius: float | None
    reason: str
    time: float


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


class MadeMovable(Message, frozen=True):
    """The job's command counts as `resumable` from now on."""

    job_id: Name


class Released(Message, frozen=True):
    """On this host, the job holds nothing that `allocation` or an earlier one took from it."""

    job_id: Name
    host: Name
    allocation: Positive


class Move(Value, frozen=True):
    job_id: Name
    #: The move is void once the job has a newer allocation.
    allocation: Positive
    shares: tuple[Share, ...]


class MovesProposed(Message, frozen=True):
    """The answer to every `Blocked`, or with no `job_id`, a way out of a warm zone.

    The moves' shares are free. Where they only clear the way for others, asking again once they
    are made gives the rest. With no moves, `reason` says why.
    """

    job_id: Name | None
    moves: tuple[Move, ...]
    #: What the waiting job will get.
    room: tuple[Share, ...]
    reason: str
    time: float


Event = (
    HostMapped
    | HostUnmapped
    | ZoneChanged
    | Placed
    | PlacementRefused
    | Withdrawn
    | Released
    | MadeMovable
    | MovesProposed
)
