"""The events in the scheduler's log."""

from typing import Literal

from podyard_proto.base import Message, Name, Positive
from podyard_proto.inventory import Share
from podyard_proto.job import JobSpec

RevokeCause = Literal["paused", "preempted", "cancelled", "ended"]


class Allocated(Message, frozen=True):
    """The job should hold exactly these shares, in place of whatever it held.

    With fewer than `min_workers` shares it keeps its hosts, and their snapshots, and waits.
    """

    job_id: Name
    #: Counts the job's `Allocated` and `Revoked` events; every answer names it.
    allocation: Positive
    user: Name
    spec: JobSpec
    shares: tuple[Share, ...]
    min_workers: Positive
    reason: str
    #: The sizes that the job may ask for, in rising order; empty where any size is legal.
    sizes: tuple[int, ...] = ()


class Revoked(Message, frozen=True):
    """The job should hold nothing. Every job that was ever allocated ends with a final one."""

    job_id: Name
    allocation: Positive
    cause: RevokeCause
    reason: str


class Scaled(Message, frozen=True):
    """A user set the job's target size."""

    job_id: Name
    workers: Positive


Event = Allocated | Revoked | Scaled
