"""The durable record of a job, from its submission until it has ended and holds nothing."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from podyard_proto.inventory import Share
from podyard_proto.job import JobSpec
from podyard_proto.job_verbs import WorkerStatus
from podyard_proto.scheduler import RevokeCause
from podyard_proto.states import ENDED, JobState
from podyard_scheduler.state.time_accounts import TimeAccount

Shares = tuple[Share, ...]


class Job(Struct, gc=False):
    """All that is stored of a live job.

    The names of the fields are the snapshot format, so some are older than the words used
    elsewhere; their comments say what they hold.
    """

    job_id: str
    user: str
    spec: JobSpec
    #: Its place among all submissions, from 1.
    number: int
    submitted_at: float
    #: The workers that the job should have, and the most that it can use. 0 stands for one slice of
    #: its topology.
    target: int
    max_workers: int
    #: When it last started, stopped or changed size.
    since: float
    #: Its run time by its estimate or by history, as known at submission; 0 if neither tells.
    expected_s: float = 0
    #: Classes of how fast its user was submitting and how large it is; see `run_times.groups`.
    pace: int = 0
    size_class: int = 0

    state: JobState = "pending"
    reason: str = ""
    #: The state that it takes, or has taken, once stopped.
    stop: Literal["paused", "cancelled", "failed"] | None = None
    #: The jobs in `after` that have yet to complete.
    awaited: tuple[str, ...] = ()
    #: The job whose newest checkpoint it starts from.
    source: str | None = None

    #: The number of its newest `Allocated` or `Revoked`; 0 before the first.
    allocation: int = 0
    #: What the job should hold, by its newest allocation.
    shares: Shares = ()
    #: What layout last confirmed.
    placed: Shares = ()
    #: The allocations that layout has yet to answer, as (allocation number, shares).
    plans: tuple[tuple[int, Shares], ...] = ()
    #: The shares that it gave up and that are not yet free, each with the allocation that took it.
    releasing: tuple[tuple[int, Share], ...] = ()
    #: The devices of `shares`, and the fewest workers that it runs with.
    devices: float = 0
    min_workers: int = 1
    #: The only sizes that its program can run at; none if any will do.
    sizes: tuple[int, ...] = ()
    #: Every host that it has ever been allocated. Only these may write its output.
    hosts: tuple[str, ...] = ()
    #: The kind of device that it has state for, and so must stay on.
    kind: str | None = None
    #: Why it holds nothing, if its last allocation was a `Revoked`.
    revoked: RevokeCause | None = None
    #: False from an allocation until no process is left after a `Revoked`.
    settled: bool = True
    #: How many of its plans layout has refused in a row, and when it last did.
    refusals: int = 0
    refused_at: float = 0

    #: The size that it had before it lost hosts, which it regains ahead of waiting jobs.
    regain: int = 0
    #: Whether it grows only into idle hosts, and gives them back when others need them.
    idle_only: bool = False
    target_reason: str = ""
    #: Manual sizes that no generation has had yet.
    scales: tuple[int, ...] = ()
    #: The hosts that it should leave once others are free, as (host, reason).
    swaps: tuple[tuple[str, str], ...] = ()
    #: The hosts that are being cleared for it, and the devices and shares that it will get there.
    claim: tuple[str, ...] = ()
    claimed_devices: float = 0
    claimed_shares: Shares = ()
    #: Whether it has waited for `starvation_limit` under `least_served`, and so goes first.
    promoted: bool = False
    #: If it was backfilled because it would end by a certain time, that time.
    promised_end: float | None = None
    #: Whether layout has been asked to move other jobs for it and has yet to answer; and why layout
    #: last said that no move would help.
    asking: bool = False
    advice: str = ""

    #: For how long it has waited and run, up to `since`.
    waited_s: float = 0
    ran_s: float = 0
    #: Its attained service, in device-seconds.
    served: float = 0
    #: When its present run began.
    run_began: float = 0
    #: Until then, neither `fair` nor `least_served` takes its devices.
    protected_until: float = 0
    peak_devices: float = 0

    step: int = 0
    #: The steps to take, as reported by a program whose job file gives none.
    steps: int | None = None
    generation: int = 0
    #: The size of that generation; 0 once it has ended.
    generation_workers: int = 0
    workers: dict[str, WorkerStatus] = {}
    metrics: dict[str, float | None] = {}
    checkpoint: str | None = None
    best_checkpoint: str | None = None
    warnings: dict[str, str] = {}
    started_at: float | None = None
    ended_at: float | None = None
    #: How the time for which it held devices was spent.
    books: TimeAccount = TimeAccount()
    #: The sweep that it belongs to, and the fields in which the sweep's jobs differ.
    sweep: str | None = None
    swept: tuple[str, ...] = ()
    #: As in its status, and the host that wrote each list of outputs.
    outputs: dict[str, int] = {}
    more_outputs: bool = False
    outputs_dir: str | None = None
    output_hosts: dict[str, str] = {}

    @property
    def runs(self) -> bool:
        """Whether it has been allocated enough workers to run."""
        return len(self.shares) >= self.min_workers

    @property
    def wants_room(self) -> bool:
        return not (self.runs or self.stop or self.awaited or self.state in ENDED)

    @property
    def is_short(self) -> bool:
        """Whether it has lost too many hosts to run, and keeps the rest while it waits."""
        return self.allocation > 0 and self.revoked is None and not self.runs

    @property
    def can_be_sliced(self) -> bool:
        """Whether it may be time-sliced: stopped for other jobs, to go on later."""
        return self.spec.can_resume and self.spec.reservation == "shared"

    def usable(self, size: int) -> int:
        """The largest size, up to this one, that its program can run at; 0 if there is none."""
        return max((n for n in self.sizes if n <= size), default=0) if self.sizes else size

    def run_time(self, now: float) -> float:
        return self.ran_s + (now - self.since if self.runs else 0)

    def service(self, now: float) -> float:
        """Device-seconds so far."""
        return self.served + (self.devices * (now - self.since) if self.runs else 0)

    def drop_claim(self) -> None:
        self.claim, self.claimed_devices, self.claimed_shares = (), 0, ()

    def tally(self, now: float) -> None:
        """Bring the totals up to date. Call it before changing `runs` or `wants_room`."""
        elapsed = max(0.0, now - self.since)
        if self.runs:
            self.ran_s += elapsed
            self.served += elapsed * self.devices
        elif not (self.stop or self.awaited):
            self.waited_s += elapsed
        self.since = now

    def confirm(self, allocation: int, shares: Shares) -> None:
        """Follow layout's ledger: what the job held beyond `shares` is now releasing."""
        if self.placed or self.releasing:
            given_up = (*self.releasing, *((allocation, share) for share in self.placed))
            if shares:
                kept = {share.host: share for share in shares}
                given_up = tuple(item for item in given_up if kept.get(item[1].host) != item[1])
            self.releasing = given_up
        self.placed = shares

    def footprint(self) -> Shares:
        """All that no other job may be planned on, as one share for each host."""
        if not self.releasing:
            if not self.plans:
                return self.placed
            if len(self.plans) == 1 and not (self.placed and self.plans[0][1]):
                return self.placed or self.plans[0][1]
        elif len(self.releasing) == 1 and not (self.placed or self.plans):
            return (self.releasing[0][1],)
        merged: dict[str, Share] = {}
        planned = (share for _, shares in self.plans for share in shares)
        for share in (*self.placed, *planned, *(share for _, share in self.releasing)):
            other = merged.get(share.host)
            if other is not None and other != share:
                share = replace(share, chips=tuple(sorted({*share.chips, *other.chips})))
            merged[share.host] = share
        return tuple(merged.values())
