"""Job traces, as CSV, a workload log or a cluster's own history; and fault traces."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

import msgspec

from podyard.simulator import workload_logs
from podyard.simulator.tables import read_rows, read_text
from podyard.simulator.trace_job import TraceJob
from podyard.simulator.workload_logs import Skipped
from podyard_proto.job import Priority
from podyard_proto.job_verbs import JobStatus
from podyard_proto.parsing import InvalidInput
from podyard_proto.states import ENDED

__all__ = ["Fault", "TraceJob", "from_history", "read_faults", "read_trace"]

_PRIORITIES: tuple[Priority, ...] = get_args(Priority)
#: A row that a spreadsheet adds below the data.
_TOTAL = re.compile(r"((grand |sub)?totals?|sum|average|mean):?", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Fault:
    """A span of time for which one node of a fault trace is down."""

    node: str
    start_s: float
    end_s: float


def read_trace(path: Path, skipped: Skipped | None = None) -> list[TraceJob]:
    """The jobs in order of submission. The file's content, not its name, gives its format.

    The records of a workload log that are left out are counted in `skipped`.
    """
    text, skipped = read_text(path), skipped or Skipped()
    if re.match(r"\s*\[", text):
        try:
            jobs = from_history(msgspec.json.decode(text, type=list[JobStatus]))
        except (msgspec.DecodeError, RecursionError) as error:
            raise InvalidInput(
                f"{path}: not the output of `podyard jobs --json`: {error}"
            ) from None
    elif workload_logs.is_swf(path, text):
        jobs = workload_logs.read_swf(path, text, skipped)
    elif workload_logs.is_sacct(text):
        jobs = workload_logs.read_sacct(path, text, skipped)
    else:
        jobs = _from_csv(path, text)
    if not jobs:
        why = f": {skipped.describe()}" if skipped.total else ""
        raise InvalidInput(f"{path}: there is no job in it{why}")
    return sorted(jobs, key=lambda job: job.submit_s)


def from_history(statuses: Iterable[JobStatus]) -> list[TraceJob]:
    """The jobs that ran and have ended, each at the largest size that it had."""
    ran = [s for s in statuses if s.state in ENDED and s.run_time_s > 0 and s.devices > 0]
    ran.sort(key=lambda status: status.submitted_at)
    return [
        TraceJob(
            s.job_id,
            s.submitted_at - ran[0].submitted_at,
            s.run_time_s,
            int(-(-s.devices // 1)),
            s.user,
            s.queue,
            s.priority,
            s.estimate_s,
            s.name,
        )
        for s in ran
    ]


def read_faults(path: Path) -> list[Fault]:
    faults = []
    for row in read_rows(path, read_text(path), ("node", "start_s", "end_s"), ("start_s", "end_s")):
        fault = Fault(row.text("node"), row.seconds("start_s"), row.seconds("end_s"))
        if not fault.node:
            raise row.error("node", "a name")
        if fault.end_s < fault.start_s:
            raise row.error("end_s", "a time at or after start_s")
        faults.append(fault)
    return faults


def _from_csv(path: Path, text: str) -> list[TraceJob]:
    required = ("submit_s", "runtime_s", "devices")
    jobs: list[TraceJob] = []
    ranks: dict[int, float] = {}
    for row in read_rows(path, text, required, (*required, "estimate_s")):
        job_id = re.sub(r"^(\d+)[.,]0+$", r"\1", row.text("job_id"))
        if _TOTAL.fullmatch(job_id):
            continue
        priority = row.text("priority").lower()
        if priority not in _PRIORITIES and not row.is_missing("priority"):
            ranks[len(jobs)] = row.number("priority", f"{', '.join(_PRIORITIES)} or a number")
        job = TraceJob(
            job_id=job_id or str(len(jobs) + 1),
            submit_s=row.seconds("submit_s"),
            runtime_s=row.seconds("runtime_s"),
            devices=row.count("devices"),
            user=row.text("user"),
            queue=row.text("queue"),
            priority=next((name for name in _PRIORITIES if name == priority), "normal"),
            estimate_s=None if row.is_missing("estimate_s") else row.seconds("estimate_s") or None,
            name=row.text("name"),
            where=row.where,
        )
        jobs.append(job)
    # 0 to 3 are the levels themselves. Other numbers are spread over the levels, in their order.
    values = [0.0, 1, 2, 3] if {*ranks.values()} <= {0, 1, 2, 3} else sorted({*ranks.values()})
    levels = {value: _PRIORITIES[4 * place // len(values)] for place, value in enumerate(values)}
    for index, rank in ranks.items():
        jobs[index] = replace(jobs[index], priority=levels[rank])
    return jobs
