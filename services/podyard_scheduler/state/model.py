"""All that the scheduler must remember, as plain data. `apply` alone changes it."""

from msgspec import Struct, field

from podyard_proto.accounting import Goodput
from podyard_proto.job import JobSpec
from podyard_proto.layout import HostMapped
from podyard_proto.states import JobState
from podyard_scheduler.state.fair_share import Account
from podyard_scheduler.state.job import Job
from podyard_scheduler.state.request_ids import RequestIds
from podyard_scheduler.state.run_times import RunTimeHistory
from podyard_scheduler.state.time_accounts import DeviceUsage
from podyard_shared.settings.scheduling import SchedulingSettings

#: The most ended jobs that stay in memory, by count and by size. The archive has the rest.
ENDED_JOBS = 10_000
ENDED_BYTES = 16 * 2**20


class EndedJob(Struct, frozen=True, gc=False):
    """What is kept of a job that has ended and holds nothing."""

    number: int
    user: str
    state: JobState
    started_at: float | None
    checkpoint: str | None
    #: Its last `JobStatus`, encoded.
    status: bytes
    hosts: tuple[str, ...] = ()
    #: Whether it had left memory, and was read back from the archive.
    recalled: bool = False
    outputs_dir: str | None = None
    output_hosts: dict[str, str] = {}

    @property
    def size(self) -> int:
        """Roughly, in bytes."""
        return len(self.status) + 16 * len(self.hosts) + 32 * len(self.output_hosts)


class State(Struct):
    """The scheduler's stored state. The names of the fields are the snapshot format."""

    settings: SchedulingSettings = SchedulingSettings()
    hosts: dict[str, HostMapped] = {}
    #: In order of submission.
    jobs: dict[str, Job] = {}
    #: The newest ones, in order of ending.
    ended: dict[str, EndedJob] = {}
    ended_bytes: int = 0
    #: By "queue" and by "queue/user".
    accounts: dict[str, Account] = {}
    history: RunTimeHistory = field(default_factory=RunTimeHistory)
    #: Which job each request id gave.
    receipts: RequestIds = field(default_factory=RequestIds)
    submissions: int = 0
    starts: int = 0
    preemptions: int = 0
    moves: int = 0
    outcomes: dict[str, int] = {}
    #: By day, then by "user/queue".
    usage: dict[int, dict[str, DeviceUsage]] = {}
    #: The goodput of all jobs in device-seconds, as far as their time accounts are settled.
    device_seconds: Goodput = Goodput()
    #: The ended jobs that are not yet in the archive, and so must stay in `ended`, with their specs
    #: where known. It is `None` where there is no archive, as in a simulation.
    unarchived: dict[str, JobSpec | None] | None = None
    #: How many ended jobs have left memory.
    forgotten: int = 0
