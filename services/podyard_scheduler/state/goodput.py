"""Dividing the time for which a job holds devices.

The scheduler's clock gives the whole, and a worker's stopwatch the parts within a generation. What
no worker accounts for is start-up, saving or recovery, by what came before it. So the parts always
add up to the whole, whatever reports were lost.
"""

from msgspec.structs import astuple, replace

from podyard_proto.accounting import Goodput, Spent
from podyard_proto.output import Progress
from podyard_proto.scheduler import GenerationNoted, TimeNoted
from podyard_scheduler.state.job import Job
from podyard_scheduler.state.model import State

PARTS = Goodput.__struct_fields__
#: A worker may outlive the job's hold on its devices. That time is taken from the parts in order.
_LAST_FIRST = ("saving_s", "productive_s", "repeated_s", "data_s", "compile_s", "startup_s")


def so_far(job: Job, progress: Progress | None, now: float) -> Goodput:
    """The job's goodput up to now.

    The time since the last finished step counts as productive, until a failure says otherwise.
    """
    spent = progress.spent if progress else None
    parts = _unsettled(job, spent, now, "productive_s")
    return _sum(job.books.settled, parts)


def unsettled_device_seconds(job: Job, progress: Progress | None, now: float) -> dict[str, float]:
    spent = progress.spent if progress else None
    return _weighted(job, _unsettled(job, spent, now, "productive_s"), now)


def begin(state: State, job: Job, event: GenerationNoted) -> None:
    """Settle the time before a generation that has just started."""
    account = job.books
    _settle(state, job, None, event.time, account.gap)
    job.books = replace(
        job.books,
        began=event.time,
        saved_at=account.saved_at if account.gap == "recovery_s" else event.time,
        workers=event.workers,
        resizes=account.resizes + (account.workers not in (0, event.workers)),
    )


def end(state: State, job: Job, event: TimeNoted) -> None:
    """Settle a generation that has ended, and choose what the time after it counts as."""
    failed = event.ending == "failed"
    _settle(state, job, event.spent, event.time, "recovery_s" if failed else "saving_s")
    account = replace(job.books, began=None, failures=job.books.failures + failed)
    if event.spent:
        account = replace(account, stepped_at=event.spent.time)
    if failed:
        account = replace(account, gap="recovery_s")
    elif event.ending == "finished":
        account = replace(account, gap="saving_s" if job.spec.program else "startup_s")
    elif event.spent or not _tells_time(job):
        account = replace(account, gap="startup_s")
    job.books = account


def close(state: State, job: Job) -> None:
    """Settle the last of the time of a job that has ended."""
    if job.allocation:
        _settle(state, job, None, job.books.time, job.books.gap)


def _settle(state: State, job: Job, spent: Spent | None, now: float, tail: str) -> None:
    parts = _unsettled(job, spent, now, tail)
    weighted = _weighted(job, parts, now)
    state.device_seconds = _sum(state.device_seconds, weighted)
    job.books = replace(
        job.books,
        settled=_sum(job.books.settled, parts),
        settled_device_s=job.books.settled_device_s + sum(weighted.values()),
    )


def _unsettled(job: Job, spent: Spent | None, now: float, tail: str) -> dict[str, float]:
    """Divide the time that is not yet settled among the parts of goodput.

    `spent` is a worker's last report, and the time after that report goes to the part `tail`.
    """
    account = job.books
    whole = max(0.0, account.held_s + _open_s(job, now) - sum(astuple(account.settled)))
    if account.began is None or (spent is None and _tells_time(job)):
        return {account.gap: whole}
    if spent is None:
        return {"productive_s": whole}  # A plain command tells nothing of its time.
    parts = {name: max(0.0, getattr(spent.parts, name)) for name in _LAST_FIRST}
    left = whole
    for name in reversed(_LAST_FIRST):
        parts[name] = min(parts[name], left)
        left -= parts[name]
    after = min(left, max(0.0, now - spent.time))
    before = parts.pop("startup_s") + left - after
    for name, seconds in ((account.gap, before), (tail, after)):
        parts[name] = parts.get(name, 0) + seconds
    return parts


def _tells_time(job: Job) -> bool:
    """Whether its workers have stopwatches, as a command's do once it has reported a step."""
    return job.spec.program is not None or bool(job.books.stepped_at)


def _weighted(job: Job, parts: dict[str, float], now: float) -> dict[str, float]:
    """Turn the unsettled parts from seconds into device-seconds."""
    account, whole = job.books, sum(parts.values())
    device_s = account.device_s + job.devices * _open_s(job, now) - account.settled_device_s
    return {name: max(0.0, device_s) * s / whole for name, s in parts.items()} if whole else {}


def _open_s(job: Job, now: float) -> float:
    """For how long the job has held devices since its account was last brought up to date."""
    return max(0.0, now - job.books.time) if job.shares else 0.0


def _sum(goodput: Goodput, parts: dict[str, float]) -> Goodput:
    return Goodput(*[getattr(goodput, name) + parts.get(name, 0) for name in PARTS])
