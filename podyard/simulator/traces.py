"""Job traces, as CSV, Standard Workload Format or a cluster's own history; and fault traces."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

import msgspec

from podyard.simulator.tables import TableRow, read_rows, read_text
from podyard_proto.job import Priority
from podyard_proto.job_verbs import JobStatus
from podyard_proto.parsing import InvalidInput
from podyard_proto.states import ENDED

_PRIORITIES: tuple[Priority, ...] = get_args(Priority)
_SWF_FIELDS = 18
#: A row that a spreadsheet adds below the data.
_TOTAL = re.compile(r"((grand |sub)?totals?|sum|average|mean):?", re.IGNORECASE)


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


@dataclass(frozen=True, slots=True)
class Fault:
    """A span of time for which one node of a fault trace is down."""

    node: str
    start_s: float
    end_s: float


def read_trace(path: Path) -> list[TraceJob]:
    """The jobs in order of submission. The file's content, not its name, gives its format."""
    text = read_text(path)
    rows = (line.split() for line in text.splitlines() if not line.lstrip().startswith(";"))
    first = next(filter(None, rows), [""])
    if first[0].startswith("["):
        try:
            jobs = from_history(msgspec.json.decode(text, type=list[JobStatus]))
        except msgspec.DecodeError as error:
            raise InvalidInput(
                f"{path}: not the output of `podyard jobs --json`: {error}"
            ) from None
    elif ".swf" in path.name.lower() or (len(first) == _SWF_FIELDS and first[1].isdigit()):
        jobs = _from_swf(path, text)
    else:
        jobs = _from_csv(path, text)
    if not jobs:
        raise InvalidInput(f"{path}: there is no job in it")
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
            devices=_devices(row, "devices"),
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


def _from_swf(path: Path, text: str) -> list[TraceJob]:
    """The jobs of a Standard Workload Format file that ran. There, -1 means "not known"."""
    columns = {"submit time": 1, "run time": 3, "processors": 4, "requested processors": 7}
    columns |= {"requested time": 8, "user": 11, "executable": 13, "queue": 14}
    jobs = []
    for number, line in enumerate(text.splitlines(), start=1):
        fields = line.partition(";")[0].split()
        if not fields:
            continue
        where = f"{path}, line {number}"
        if len(fields) < _SWF_FIELDS:
            raise InvalidInput(f"{where}: {len(fields)} fields, but the format has {_SWF_FIELDS}")
        known = {name: fields[i] for name, i in columns.items() if fields[i].split(".")[0] != "-1"}
        row = TableRow(where, known, ".")
        size = "processors" if "processors" in known else "requested processors"
        if not all(name in known and row.number(name) for name in ("run time", size)):
            continue
        job = TraceJob(
            job_id=fields[0],
            submit_s=row.number("submit time"),
            runtime_s=row.number("run time"),
            devices=_devices(row, size),
            user=row.text("user"),
            queue=row.text("queue"),
            estimate_s=row.number("requested time") or None if "requested time" in known else None,
            name=row.text("executable"),
            where=where,
        )
        jobs.append(job)
    return jobs


def _devices(row: TableRow, column: str) -> int:
    expected = "a whole number, 1 or more"
    devices = row.number(column, expected)
    if devices < 1 or devices != int(devices):
        raise row.error(column, expected)
    return int(devices)
