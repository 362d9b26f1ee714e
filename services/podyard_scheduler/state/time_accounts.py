"""What is kept of allocated time: each job's, and each user's by day."""

from typing import Literal

from msgspec import Struct

from podyard_proto.accounting import Goodput


class TimeAccount(Struct, frozen=True, gc=False):
    #: For how long the job has held devices, and its device-seconds, up to `time`.
    held_s: float = 0
    device_s: float = 0
    time: float = 0
    #: What is settled of those: all before its live generation, or up to its last one's end.
    settled: Goodput = Goodput()
    settled_device_s: float = 0
    #: What the time counts as, until a worker computes again.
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
    device_s: float = 0
    cost: float = 0
    unpriced_device_s: float = 0
