"""What the scheduler and the provisioner report to each other, and the verb `pods`.

Each report is a whole state and is sent again and again, so a lost one costs only time.
"""

from podyard_proto.base import Count, Message, Name, Value
from podyard_proto.inventory import Share
from podyard_proto.job import Reservation, Resources
from podyard_proto.layout import HostMapped
from podyard_proto.states import PodState

#: Each side reports at least this often, and takes the other for gone after `SILENCE_S`.
REPORT_S = 1.0
SILENCE_S = 10.0


class Want(Value, frozen=True):
    """A job that waits for hosts, to start or to grow."""

    job_id: Name
    resources: Resources
    reservation: Reservation
    #: The fewest workers that it runs with, and its target; 0 stands for one slice of its topology.
    low: Count
    high: Count
    #: The only sizes that its program can run at; empty if any will do.
    sizes: tuple[int, ...]
    holds: tuple[Share, ...]
    #: The queue whose limit it counts against, if any.
    queue: Name | None
    since: float


class Demand(Message, frozen=True):
    """From the scheduler: its map, and the jobs that it could not place there, in their order."""

    hosts: tuple[HostMapped, ...]
    #: What jobs hold, or are about to get.
    taken: tuple[Share, ...]
    #: The hosts on which jobs have given up chips that are not yet free.
    releasing: tuple[Name, ...]
    wants: tuple[Want, ...]
    #: The devices that jobs may still be given: by each queue that has a limit, and in all.
    queue_headroom: dict[Name, float] = {}
    headroom: float | None = None


class Outlook(Value, frozen=True):
    """What is being done for some waiting jobs, or what stands in the way."""

    job_ids: tuple[Name, ...]
    reason: str
    #: When their pods should be ready, if any are coming.
    ready_at: float | None = None
    #: Whether no source could ever serve them.
    unfit: bool = False


class PodStatus(Value, frozen=True):
    name: Name
    source: Name
    state: PodState
    reason: str
    #: Those that have joined.
    hosts: tuple[Name, ...]
    zone: str
    accelerator: str
    requested_at: float
    #: Of its executors, where the provider is `local`.
    pids: tuple[int, ...] = ()


class SourceStatus(Value, frozen=True):
    name: Name
    #: The pods that count against `max_pods`.
    pods: Count
    max_pods: Count
    #: Why some of its zones are asked for nothing now; empty if all are open.
    reason: str


class Overhead(Value, frozen=True):
    """What one source's pods cost on one day, beyond what jobs were charged."""

    day: Count
    source: Name
    #: "starting" or "idle".
    part: str
    device_s: float = 0
    cost: float = 0
    unpriced_device_s: float = 0


class Supply(Message, frozen=True):
    """From the provisioner: its pods, and what waiting jobs can expect."""

    pods: tuple[PodStatus, ...]
    sources: tuple[SourceStatus, ...]
    outlooks: tuple[Outlook, ...]
    overheads: tuple[Overhead, ...]


class Pods(Message, frozen=True):
    """Answered by a `PodList`, oldest first, a page at a time."""

    cursor: Count = 0


class PodList(Message, frozen=True):
    pods: tuple[PodStatus, ...]
    sources: tuple[SourceStatus, ...]
    cursor: Count | None = None
