"""Every legal change of state, as tables."""

from collections.abc import Mapping
from typing import Literal, TypeVar

JobState = Literal["pending", "running", "paused", "completed", "failed", "cancelled"]
HostState = Literal["ready", "draining", "quarantined", "lost"]
WorkerState = Literal["initializing", "active", "draining", "paused", "failed", "removing"]
PodState = Literal["requested", "joining", "ready", "leaving"]

JOB: Mapping[JobState, set[JobState]] = {
    # A job can end while it is being stopped, so every live state leads to every outcome.
    "pending": {"running", "paused", "completed", "failed", "cancelled"},
    "running": {"pending", "paused", "completed", "failed", "cancelled"},
    "paused": {"pending", "completed", "failed", "cancelled"},
    "completed": set(),
    "failed": set(),
    "cancelled": set(),
}
ENDED: frozenset[JobState] = frozenset(state for state, onward in JOB.items() if not onward)

HOST: Mapping[HostState, set[HostState]] = {
    "ready": {"draining", "quarantined", "lost"},
    "draining": {"ready", "quarantined", "lost"},
    "quarantined": {"ready", "draining", "lost"},
    "lost": {"ready", "draining", "quarantined"},
}

#: A worker is a job's seat on one host; each generation puts a new process in it.
WORKER: Mapping[WorkerState, set[WorkerState]] = {
    "initializing": {"active", "draining", "paused", "failed", "removing"},
    "active": {"draining", "paused", "failed", "removing"},
    "draining": {"paused", "failed", "removing"},
    "paused": {"initializing", "failed", "removing"},
    "failed": {"initializing", "removing"},
    "removing": {"initializing", "failed"},
}

#: A provisioned pod is never repaired, only replaced.
POD: Mapping[PodState, set[PodState]] = {
    "requested": {"joining", "leaving"},
    "joining": {"ready", "leaving"},
    "ready": {"leaving"},
    "leaving": set(),
}

S = TypeVar("S", bound=str)


class IllegalTransition(RuntimeError):
    """A bug in a core: no input should lead here."""


def move(table: Mapping[S, set[S]], old: S, new: S) -> S:
    if new != old and new not in table[old]:
        raise IllegalTransition(f"{old} cannot become {new}")
    return new
