"""The scheduler's side of provisioning: it reports demand, and passes on what comes back.

Nothing here is stored, and nothing is sent unless a provisioner has been heard.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

import msgspec
from msgspec.structs import replace

from podyard_proto import limits
from podyard_proto.accounting import UsageRow
from podyard_proto.job_verbs import JobStatus
from podyard_proto.provisioning import (
    REPORT_S,
    SILENCE_S,
    Demand,
    Outlook,
    Overhead,
    PodList,
    Supply,
    Want,
)
from podyard_proto.replies import Refused
from podyard_scheduler.forecast.estimator import Wait, eta_fields
from podyard_scheduler.state.index import JobIndex
from podyard_scheduler.state.live_job import LiveJob
from podyard_shared.paging import by_position, fill_page

#: The most waiting jobs that a report has: of those that make the same request, and in all.
_WANTS_ALIKE = 500
_WANTS = 2000
#: A report takes time for each host and job in it, so a large one is made less often.
_PAUSE_S_PER_ITEM = 2e-4


class Provisioning:
    """What the scheduler knows of the provisioner, if the cluster has one."""

    def __init__(self) -> None:
        #: Whether the settings have a source of pods.
        self.is_expected = False
        self._supply = Supply((), (), (), ())
        self._outlooks: dict[str, Outlook] = {}
        self._heard_at = self._reported_at = -math.inf
        self._pause_s = 0.0
        self._has_news = False

    def hear(self, supply: Supply, now: float) -> None:
        self._supply, self._heard_at = supply, now
        self._outlooks = {job_id: one for one in supply.outlooks for job_id in one.job_ids}

    def _is_heard(self, now: float) -> bool:
        return abs(now - self._heard_at) < SILENCE_S

    def report(self, index: JobIndex, now: float, has_news: bool) -> Demand | None:
        """The report for the provisioner, if one is due."""
        self._has_news |= has_news
        due_s = self._pause_s if self._has_news else max(self._pause_s, REPORT_S)
        if not self._is_heard(now) or abs(now - self._reported_at) < due_s:
            return None
        demand = _demand(index)
        self._reported_at, self._has_news = now, False
        items = len(demand.hosts) + len(demand.wants)
        self._pause_s = min(items * _PAUSE_S_PER_ITEM, SILENCE_S / 4)
        return demand

    def amend(self, status: JobStatus, index: JobIndex, live: LiveJob, now: float) -> JobStatus:
        """A job's status, with what is being done to get it a pod."""
        job, outlook = live.job, self._outlooks.get(live.job.job_id)
        if not self._is_heard(now):
            if not (self.is_expected and job.wants_room):
                return status
            return replace(status, reason=f"{status.reason}; the provisioner is not running")
        if outlook is None or not (job.wants_room or _wants_to_grow(live)):
            return status
        # That the job fits none of the hosts that there are now is beside the point.
        parts = [status.reason, outlook.reason]
        if not (job.runs or outlook.unfit or index.minimum(live.request).kinds):
            parts = [outlook.reason, job.reason]
        status = replace(status, reason="; ".join(filter(None, parts))[: limits.REASON_CHARS])
        if outlook.ready_at is None or job.runs:
            return status
        wait_s = max(0.0, outlook.ready_at - now)
        if status.start_eta_s is not None and status.start_eta_s <= wait_s:
            return status
        wait = Wait(wait_s, wait_s / 2, wait_s * 2)
        return replace(status, **eta_fields(wait, live.expected_left(now)))

    def pods(self, cursor: int, now: float) -> PodList | Refused:
        if not self._is_heard(now) and (self.is_expected or self._supply.pods):
            advice = "restart `podyard control`, or run `podyard serve provisioner`"
            return Refused("unavailable", f"the provisioner is not running; {advice}")
        page = fill_page(
            by_position(self._supply.pods, cursor),
            max_size=limits.MESSAGE_BYTES // 2,
            size_of=lambda pod: len(msgspec.json.encode(pod)) + 1,
        )
        return PodList(page.items, self._supply.sources, page.cursor)

    def overhead_rows(self, first_day: int, last_day: int | None) -> list[UsageRow]:
        """Starting and idle time, as the usage of "provisioner" in queues such as "spot-idle"."""
        days: dict[str, list[Overhead]] = defaultdict(list)
        for one in self._supply.overheads:
            if first_day <= one.day and (last_day is None or one.day <= last_day):
                days[f"{one.source[:54]}-{one.part}"].append(one)
        return [
            UsageRow(
                "provisioner",
                queue,
                sum(one.device_s for one in some) / 3600,
                sum(one.cost for one in some),
                sum(one.unpriced_device_s for one in some) / 3600,
            )
            for queue, some in sorted(days.items())
        ]


def _demand(index: JobIndex) -> Demand:
    capacity = index.capacity
    claims = [share for live in index.urgent.values() for share in live.job.claimed_shares]
    releasing = {
        share.host
        for live in index.releasing.values()
        for share in set(live.footprint).difference(live.job.shares)
    }
    return Demand(
        hosts=tuple(index.state.hosts.values()),
        taken=(*(share for live in index.holders.values() for share in live.job.shares), *claims),
        releasing=tuple(sorted(releasing)),
        wants=tuple(map(_want, islice(_in_order(index), _WANTS))),
        queue_headroom={
            name: capacity.under_limit(queue)
            for name, queue in index.queues.items()
            if queue.limit < math.inf
        },
        headroom=None if capacity.cap == math.inf else capacity.cap - capacity.held,
    )


def _in_order(index: JobIndex) -> Iterator[LiveJob]:
    """Jobs that lost hosts, then the queues, then jobs that run below their target."""
    yield from (live for live in index.urgent.values() if not live.job.claim)
    queued = (live for one in index.subqueues.values() for _, live in one.items[:_WANTS_ALIKE])
    yield from sorted(queued, key=lambda j: (not j.quota_queue, -j.queue.level, j.sort_key))
    yield from filter(_wants_to_grow, index.off_target.values())


def _wants_to_grow(live: LiveJob) -> bool:
    """A job that grows only into idle hosts is no reason to pay for more."""
    job = live.job
    return job.runs and len(job.shares) < job.target and not job.idle_only


def _want(live: LiveJob) -> Want:
    job, request = live.job, live.request
    return Want(
        job.job_id,
        replace(job.spec.resources, accelerator=request.need.kind),
        job.spec.reservation,
        request.low,
        0 if job.idle_only else job.target,
        request.sizes,
        job.shares,
        live.quota_queue.name if live.quota_queue else None,
        job.since,
    )
