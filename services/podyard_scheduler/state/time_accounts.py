"""What is kept of allocated time: each job's, and each user's by day."""

from typing import Literal

from msgspec import Struct

from podyard_proto.accounting import Goodput


class TimeAccount(Struct, frozen=True, gc=False):
    """How a job has spent the time for which it held devices. `goodput` keeps it.

    Time is *settled* once it has been divided among the parts of `Goodput` for good.
    """

    #: For how long the job has held devices, and its device-seconds, up to `time`.
    held_s: float = 0
    device_s: float = 0
    time: float = 0
    #: The settled part: all before the live generation, or up to the end of the last one.
    settled: Goodput = Goodput()
    settled_device_s: float = 0
    #: The part of goodput that time counts as until a worker computes again.
    gap: Literal["startup_s", "recovery_s", "saving_s"] = "startup_s"
    #: When its live generation started.
    began: float | None = None
    #: Its newest checkpoint's time, or that of a start with nothing to save.
    saved_at: float = 0
    #: When an ended generation last finished a step.
    stepped_at: float = 0
    workers: int = 0
    failures: int = 0
    resizes: int = 0


class DeviceUsage(Struct, array_like=True, gc=False):
    """The device time of one user in one queue on one day, and what it cost."""

    device_s: float = 0
    cost: float = 0
    unpriced_device_s: float = 0
