"""Asking one thing of many jobs: steering them, and comparing them."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from podyard import comparing
from podyard.client.finding import Finder, JobStatus
from podyard.errors import PodyardError
from podyard_proto.job_verbs import Cancel, Pause, Resume
from podyard_proto.parsing import InvalidInput, suggest

T = TypeVar("T")
R = TypeVar("R")
Order = Literal["cancel", "pause", "resume"]

_REQUESTS = {"cancel": Cancel, "pause": Pause, "resume": Resume}
#: Well under what the scheduler answers at once, so that other users are served meanwhile.
_AT_ONCE = 16


class Steered(NamedTuple):
    """What came of an order to several jobs."""

    statuses: list[JobStatus]
    #: Why each job that was named and did not take the order refused it, by id.
    refused: dict[str, str]
    #: The jobs of sweeps that had ended already, which is no error.
    skipped: list[str]


async def each(
    ask: Callable[[T], Awaitable[R]], items: Sequence[T], at_once: int = _AT_ONCE
) -> list[R]:
    """The answers for all the items, in order, asked for a few at a time."""
    answers: list[R] = []
    for first in range(0, len(items), at_once):
        answers += await asyncio.gather(*map(ask, items[first : first + at_once]))
    return answers


async def steer(client: Finder, order: Order, jobs: Iterable[str]) -> Steered:
    if order not in _REQUESTS:
        raise InvalidInput(f"unknown order {order!r}; {suggest(order, _REQUESTS)}")
    found = [await client.find(job) for job in jobs]
    ids = list(dict.fromkeys(job_id for one in found for job_id in one.job_ids))
    named = [one.job_ids[0] for one in found if not one.sweep]
    await each(client.status, named)  # A wrong id is refused before any job is touched.
    steered = Steered([], {}, [])

    async def tell(job_id: str) -> JobStatus:
        try:
            return await client.request(order, _REQUESTS[order](job_id), JobStatus)
        except PodyardError as error:
            if error.code != "conflict":
                raise
            if job_id in named:
                steered.refused[job_id] = str(error)
            else:
                steered.skipped.append(job_id)
            return await client.status(job_id)

    # The newest are stopped first, or each would start on the devices that an older one frees.
    direction = 1 if order == "resume" else -1
    steered.statuses.extend((await each(tell, ids[::direction]))[::direction])
    return steered


async def compare(
    client: Finder,
    jobs: str | Iterable[str],
    metric: str | None,
    mode: comparing.Mode | None,
) -> list[dict[str, Any]]:
    if mode not in (None, "min", "max"):
        raise InvalidInput(f'mode must be "min" or "max", not {mode!r}')
    statuses = await each(client.status, await client.resolve_all(jobs))
    names = dict.fromkeys(name for status in statuses for name in status.metrics)
    by = metric or ("loss" if "loss" in names else next(iter(names), "loss"))

    async def last_metrics(status: JobStatus) -> dict[str, float | None]:
        """A metric that is measured only now and then may be in the history alone."""
        if by in status.metrics or status.started_at is None:
            return status.metrics
        curve = await client.curve(status.job_id, by, points=10)
        names.update(dict.fromkeys(curve.metrics))
        return status.metrics | ({by: curve.values[-1]} if curve.values else {})

    metrics = await each(last_metrics, statuses, at_once=2)
    if metric and names and metric not in names:
        raise InvalidInput(f"none of the jobs has the metric {metric!r}; {suggest(metric, names)}")
    sign = 1 if (mode or comparing.usual_mode(by)) == "min" else -1
    rows: list[dict[str, Any]] = [
        {
            "job_id": status.job_id,
            "name": status.name,
            "state": status.state,
            "step": status.step,
            "params": status.params,
            "differs": differs,
            "metrics": last,
            "ranked_by": by,
        }
        for status, differs, last in zip(
            statuses, comparing.differences(statuses), metrics, strict=True
        )
    ]
    return sorted(
        rows, key=lambda r: ((value := r["metrics"].get(by)) is None, sign * (value or 0))
    )
