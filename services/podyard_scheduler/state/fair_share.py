"""The accounts that fair share goes by: what each queue and user has used, with decay."""

import math

from msgspec import Struct

#: The typical wait is a moving mean over about this many jobs.
_TYPICAL_WAIT_JOBS = 1500


class Account(Struct, gc=False):
    """What a queue, or one user of a queue, holds and has used."""

    devices: float = 0
    #: Decayed device-seconds, as of `time`.
    used: float = 0
    time: float = 0
    #: The value of `State.starts` at its last start. Round robin serves the lowest first.
    turn: int = 0
    #: Its jobs that have started, and how long they waited for that.
    started: int = 0
    waited_s: float = 0
    #: Those that had to wait, and a moving mean of their waits.
    waiters: int = 0
    typical_wait_s: float = 0

    def note_start(self, waited_s: float) -> None:
        self.started += 1
        self.waited_s += waited_s
        if waited_s >= 1:
            self.waiters += 1
            self.typical_wait_s += (waited_s - self.typical_wait_s) / min(
                self.waiters, _TYPICAL_WAIT_JOBS
            )

    def usage(self, now: float, half_life: float) -> float:
        """Device-seconds up to now, with exponential decay. Fair share orders by this."""
        left = math.exp2(-max(0.0, now - self.time) / half_life)
        return self.used * left + self.devices * (1 - left) * half_life / math.log(2)

    def change(self, devices: float, now: float, half_life: float) -> None:
        self.used, self.time = self.usage(now, half_life), now
        self.devices = round(self.devices + devices, 2)
