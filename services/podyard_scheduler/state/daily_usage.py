"""Device-hours and cost, by user, queue and day."""

from collections.abc import Sequence

from msgspec.structs import replace

from podyard_proto.accounting import Usage, UsagePage, UsageRow
from podyard_proto.subjects import ADMIN
from podyard_scheduler.state.job import Job
from podyard_scheduler.state.model import State
from podyard_scheduler.state.time_accounts import DeviceUsage
from podyard_shared.days import DAYS, seconds_by_day
from podyard_shared.paging import by_position, fill_page

#: The oldest days go once there are more than `DAYS`, or more than this many entries in all.
_ENTRIES = 40_000
_PAGE_ROWS = 1000


def accrue(state: State, job: Job, now: float) -> None:
    """Charge for the job's shares up to now. Call it before they change."""
    account = job.books
    elapsed = max(0.0, now - account.time) if job.shares else 0.0
    if elapsed:
        rate, key = _rate(state, job), f"{job.user}/{job.spec.queue}"
        for day, seconds in seconds_by_day(account.time, now):
            if day not in state.usage:
                _drop_oldest_days(state.usage)
            _add(state.usage.setdefault(day, {}), key, rate, seconds)
    job.books = replace(
        account,
        held_s=account.held_s + elapsed,
        device_s=account.device_s + elapsed * job.devices,
        time=max(now, account.time),
    )


def page(
    state: State, user: str, request: Usage, now: float, overhead: Sequence[UsageRow] = ()
) -> UsagePage:
    """One page of the user's usage, or of everybody's for an admin. Running jobs count to now.

    `overhead` is the time that no job held, which only an admin sees.
    """

    def is_asked(day: int) -> bool:
        return request.first_day <= day and (request.last_day is None or day <= request.last_day)

    totals: dict[str, DeviceUsage] = {}
    for day in filter(is_asked, state.usage):
        for key, use in state.usage[day].items():
            _add(totals, key, use, 1)
    for job in state.jobs.values():
        if job.shares:
            seconds = sum(
                part for day, part in seconds_by_day(job.books.time, now) if is_asked(day)
            )
            _add(totals, f"{job.user}/{job.spec.queue}", _rate(state, job), seconds)
    rows = [
        UsageRow(owner, queue, use.device_s / 3600, use.cost, use.unpriced_device_s / 3600)
        for key, use in sorted(totals.items())
        for owner, queue in [key.split("/")]
        if user in (owner, ADMIN) and use.device_s
    ]
    rows += overhead if user == ADMIN else ()
    found = fill_page(by_position(rows, request.cursor), max_items=_PAGE_ROWS)
    return UsagePage(found.items, found.cursor)


def _rate(state: State, job: Job) -> DeviceUsage:
    """The usage that one second adds. A job pays for its part of each host's chips."""
    per_hour = unpriced = whole = 0.0
    for share in job.shares:
        chips = len(share.chips) * share.percent / 100
        host = state.hosts.get(share.host)
        whole += chips
        if host is None or host.info.price_per_hour is None:
            unpriced += chips
        else:
            per_hour += host.info.price_per_hour * chips / host.info.chips
    return DeviceUsage(job.devices, per_hour / 3600, job.devices * unpriced / whole if whole else 0)


def _add(totals: dict[str, DeviceUsage], key: str, use: DeviceUsage, times: float) -> None:
    total = totals.get(key) or totals.setdefault(key, DeviceUsage())
    total.device_s += use.device_s * times
    total.cost += use.cost * times
    total.unpriced_device_s += use.unpriced_device_s * times


def _drop_oldest_days(usage: dict[int, dict[str, DeviceUsage]]) -> None:
    while len(usage) >= DAYS or sum(map(len, usage.values())) > _ENTRIES:
        del usage[min(usage)]
