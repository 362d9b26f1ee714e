"""Where allocated time goes, and what it costs."""

from podyard_proto.base import Count, Message, Name, Value


class Goodput(Value, frozen=True):
    """Each second for which a job has held devices is in exactly one of these."""

    #: Steps taken for the first time, and evaluations.
    productive_s: float = 0
    #: Loading the program and its state: at first, and after each resize, move or pause.
    startup_s: float = 0
    compile_s: float = 0
    #: Waiting for a batch to be read.
    data_s: float = 0
    #: Waiting for a snapshot or a checkpoint.
    saving_s: float = 0
    #: Steps taken again, because their result was lost.
    repeated_s: float = 0
    #: From the last step before a failure until the job computes again.
    recovery_s: float = 0


class Spent(Value, frozen=True):
    """A worker's time from its start until `time`: the end of its last step, or of its work."""

    parts: Goodput
    time: float


class Usage(Message, frozen=True):
    """The verb `usage`; answered by a `UsagePage`. Days count from 1970, in UTC."""

    first_day: Count = 0
    last_day: Count | None = None
    cursor: Count = 0


class UsageRow(Value, frozen=True):
    user: Name
    queue: Name
    device_hours: float
    #: By the hosts' `price_per_hour`.
    cost: float
    #: The part of `device_hours` on hosts with no price, which `cost` leaves out.
    unpriced_device_hours: float


class UsagePage(Message, frozen=True):
    rows: tuple[UsageRow, ...]
    cursor: Count | None = None
