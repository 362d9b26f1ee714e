"""How long past jobs ran."""

from msgspec import Struct

from podyard_scheduler.job import Job

_GROUPS = 5000


class History(Struct):
    #: A moving mean of run times, by user and name, by user, and of all.
    typical: dict[str, float] = {}

    def add(self, job: Job) -> None:
        for key in _keys(job):
            mean = self.typical.pop(key, job.ran_s)
            self.typical[key] = mean + (job.ran_s - mean) / 4
        while len(self.typical) > _GROUPS:
            del self.typical[next(iter(self.typical))]

    def expected(self, job: Job) -> float:
        return next((self.typical[key] for key in _keys(job) if key in self.typical), 0)


def _keys(job: Job) -> tuple[str, ...]:
    return f"{job.user}/{job.spec.name}", job.user, ""
