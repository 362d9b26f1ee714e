"""Finding jobs by what users know of them: the pure part of `find` and `search`."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import msgspec

from podyard_proto.replies import Refused
from podyard_proto.search_verbs import Found, Search, SweepSummary
from podyard_proto.states import JobState
from podyard_scheduler.state.live_job import LiveJob
from podyard_shared import job_ids

_CANDIDATES_SHOWN = 10
_STATES = ("running", "pending", "paused", "failed", "cancelled", "completed")


class Entry(msgspec.Struct, gc=False):
    """The fields of a job's status that searches read."""

    job_id: str
    name: str
    user: str
    state: JobState
    queue: str = "default"
    labels: dict[str, str] = {}
    params: dict[str, Any] = {}
    sweep: str | None = None
    step: int = 0
    metrics: dict[str, float | None] = {}
    run_time_s: float = 0
    #: Its place among all submissions, which a status does not have.
    number: int = 0


def live_entry(live: LiveJob, now: float) -> Entry:
    job, spec, reached = live.job, live.job.spec, live.progress or live.job
    return Entry(
        job_id=job.job_id,
        name=spec.name,
        user=job.user,
        state=job.state,
        queue=spec.queue,
        labels=spec.labels,
        params=spec.params,
        sweep=job.sweep,
        step=reached.step,
        metrics=reached.metrics,
        run_time_s=job.run_time(now),
        number=job.number,
    )


def find(entries: Sequence[Entry], user: str, text: str) -> Found | Refused:
    """What a word stands for: an id, else a sweep, else a name, else the start of one id."""
    if any(entry.job_id == text for entry in entries):
        return Found((text,))
    if members := [entry for entry in entries if entry.sweep == text]:
        return _sweep(members, text)
    if named := [entry for entry in entries if entry.name == text]:
        # An admin sees everybody's jobs, and a name must not reach another's by accident.
        own = [entry for entry in named if entry.user == user]
        if own or len({entry.user for entry in named}) == 1:
            return Found((max(own or named, key=lambda entry: entry.number).job_id,))
        return _ambiguous(text, [_described(entry) for entry in _newest_first(named)])
    jobs = [entry for entry in entries if job_ids.starts_with(entry.job_id, text)]
    members = [entry for entry in entries if entry.sweep and job_ids.starts_with(entry.sweep, text)]
    sweeps = {entry.sweep: f"{entry.sweep} (a sweep of {entry.name})" for entry in members}
    if len(jobs) + len(sweeps) > 1:
        return _ambiguous(text, [*sweeps.values(), *map(_described, _newest_first(jobs))])
    if members:
        return _sweep(members, members[0].sweep)
    return Found((jobs[0].job_id,)) if jobs else Refused("not_found", f"there is no job {text}")


def passes(entry: Entry, search: Search) -> bool:
    if (
        (search.states and entry.state not in search.states)
        or search.sweep not in (None, entry.sweep)
        or search.user not in (None, entry.user)
        or (search.name is not None and not fnmatchcase(entry.name, search.name))
    ):
        return False
    for key, value in search.labels.items():
        if key not in entry.labels or value not in (None, entry.labels[key]):
            return False
    if not search.text:
        return True
    words = [entry.job_id, entry.name, entry.user, entry.queue, entry.sweep or ""]
    words += [f"{key}={value}" for key, value in (*entry.labels.items(), *entry.params.items())]
    text = " ".join(words).casefold()
    return all(word in text for word in search.text.casefold().split())


def rows(entries: Iterable[Entry], search: Search) -> list[list[Entry]]:
    """The jobs of each row, in the order asked for. A sweep stands where its first job would."""
    key = _order(search)
    ordered = sorted(entries, key=lambda e: (key(e), e.number), reverse=search.descending)
    found: dict[str, list[Entry]] = {}
    for entry in ordered:
        found.setdefault((search.fold and entry.sweep) or entry.job_id, []).append(entry)
    return list(found.values())


def summary(members: Sequence[Entry]) -> SweepSummary:
    losses = (loss for entry in members if (loss := entry.metrics.get("loss")) is not None)
    return SweepSummary(dict(Counter(entry.state for entry in members)), min(losses, default=None))


def _order(search: Search) -> Callable[[Entry], Any]:
    last = -math.inf if search.descending else math.inf
    keys: Mapping[str, Callable[[Entry], Any]] = {
        "submitted": lambda entry: 0,
        "name": lambda entry: entry.name.casefold(),
        "user": lambda entry: entry.user,
        "queue": lambda entry: entry.queue,
        "state": lambda entry: _STATES.index(entry.state),
        "step": lambda entry: entry.step,
        "run_time": lambda entry: entry.run_time_s,
        "metric": lambda e: last if (value := e.metrics.get(search.metric)) is None else value,
    }
    return keys[search.order]


def _sweep(members: list[Entry], sweep: str | None) -> Found:
    return Found(tuple(entry.job_id for entry in _newest_first(members)[::-1]), sweep)


def _newest_first(entries: list[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: -entry.number)


def _described(entry: Entry) -> str:
    return f"{entry.job_id} ({entry.name}, {entry.user}, {entry.state})"


def _ambiguous(text: str, candidates: list[str]) -> Refused:
    more = len(candidates) - _CANDIDATES_SHOWN
    listed = ", ".join(candidates[:_CANDIDATES_SHOWN]) + (f" and {more} more" if more > 0 else "")
    return Refused("invalid", f"{text} is ambiguous; it could be {listed}")
