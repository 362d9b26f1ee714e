"""All that the scheduler must remember, as plain data. `apply` alone changes it."""

import math

from msgspec import Struct, field

from podyard_proto.accounting import Goodput
from podyard_proto.job import JobSpec
from podyard_proto.layout import HostMapped
from podyard_proto.states import JobState
from podyard_scheduler.state.job import Job
from podyard_scheduler.state.request_ids import RequestIds
from podyard_scheduler.state.run_times import RunTimeHistory
from podyard_scheduler.state.time_accounts import DeviceUsage
from podyard_shared.settings.scheduling import SchedulingSettings

#: The most ended jobs that stay in memory, by count and by size. The archive has the rest.
ENDED_JOBS = 10_000
ENDED_BYTES = 16 * 2**20
#: The typical wait is a moving mean over about this many jobs.
_TYPICAL_WAIT_JOBS = 1500


class Account(Struct, gc=False):
    """What a queue, or one user of a queue, holds and has used."""

    devices: float = 0
    #: Decayed device-seconds, as of `time`.
    used: float = 0
    time: float = 0
    #: The value of `State.starts` at its last start. Round robin serves the lowest first.
    turn: int = 0
    #: Its jobs that have started, and how long they waited for that.
    started: int = 0
    waited_s: float = 0
    #: Those that had to wait, and a moving mean of their waits.
    waiters: int = 0
    typical_wait_s: float = 0

    def note_start(self, waited_s: float) -> None:
        self.started += 1
        self.waited_s += waited_s
        if waited_s >= 1:
            self.waiters += 1
            self.typical_wait_s += (waited_s - self.typical_wait_s) / min(
                self.waiters, _TYPICAL_WAIT_JOBS
            )

    def usage(self, now: float, half_life: float) -> float:
        """Device-seconds up to now, with exponential decay. Fair share orders by this."""
        left = math.exp2(-max(0.0, now - self.time) / half_life)
        return self.used * left + self.devices * (1 - left) * half_life / math.log(2)

    def change(self, devices: float, now: float, half_life: float) -> None:
        self.used, self.time = self.usage(now, half_life), now
        self.devices = round(self.devices + devices, 2)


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
