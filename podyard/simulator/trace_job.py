"""One job of a trace, whatever format it came in."""

from dataclasses import dataclass

from podyard_proto.job import Priority


@dataclass(frozen=True, slots=True)
class TraceJob:
    """One job of a trace. Its times are in seconds."""

    job_id: str
    submit_s: float
    runtime_s: float
    devices: int
    user: str = ""
    queue: str = ""
    priority: Priority = "normal"
    estimate_s: float | None = None
    name: str = ""
    #: On a pod, the shape of its slice; by default any that has enough devices.
    topology: str | None = None
    #: Its file and line, for errors.
    where: str = ""
