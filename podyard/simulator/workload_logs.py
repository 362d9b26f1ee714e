"""The logs that other schedulers write: Standard Workload Format, and Slurm's `sacct`.

Nobody types these, and years of them always hold a few broken records. So a bad record is skipped
and counted, where a bad row of a CSV trace is refused.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path

from podyard.simulator.tables import DELIMITERS, TITLE_LINES, TableRow, column_names, lines_of
from podyard.simulator.trace_job import TraceJob
from podyard_proto.parsing import InvalidInput

_SWF_FIELDS = 18
_SWF_COLUMNS = {
    "submit time": 1,
    "run time": 3,
    "processors": 4,
    "requested processors": 7,
    "requested time": 8,
    "user": 11,
    "executable": 13,
    "queue": 14,
}
_SACCT_COMMAND = (
    "sacct --allusers --parsable2 "
    "--format JobID,JobName,User,Partition,State,Submit,Elapsed,Timelimit,AllocTRES"
)
_SACCT_CPUS = ("alloccpus", "ncpus")
_UNFINISHED = ("PENDING", "RUNNING", "SUSPENDED")
_SLURM_DURATION = re.compile(r"(?:(\d{1,6})-)?(?:(\d{1,6}):)?(\d\d?):(\d\d)(?:\.\d+)?")
#: As in `gres/gpu=8`, `gres/gpu:a100=8` and the older `gpu:8`; but not `gres/gpumem=80G`.
_ACCELERATORS = re.compile(r"(?:gres/)?[gt]pu(:[^=:]+)?[=:](\d{1,9})")

_NEVER_RAN = "never ran or had not ended"
_NO_ACCELERATOR = "had no accelerator"


@dataclass
class Skipped:
    """The records of a workload log that are not replayed."""

    #: How many sound records were left out, for each reason.
    reasons: Counter[str] = field(default_factory=Counter)
    unreadable: int = 0
    first_error: str = ""

    @property
    def total(self) -> int:
        return self.reasons.total() + self.unreadable

    def add_error(self, error: InvalidInput) -> None:
        self.unreadable += 1
        self.first_error = self.first_error or str(error)

    def describe(self) -> str:
        parts = [f"{count:,} {reason}" for reason, count in self.reasons.items()]
        if self.unreadable:
            parts.append(f"{self.unreadable:,} could not be read (first at {self.first_error})")
        return ", ".join(parts)

    def require_few_errors(self, jobs: int) -> None:
        """A log that is mostly bad is in another format, and what is left of it would mislead."""
        if self.unreadable > jobs + self.reasons.total():
            raise InvalidInput(f"{self.first_error}; most of its records cannot be read")


def is_swf(path: Path, text: str) -> bool:
    return ".swf" in path.name.lower() or any(
        len(fields) == _SWF_FIELDS and all(re.fullmatch(r"-?[\d.]+", one) for one in fields[:5])
        for _, fields in islice(_swf_records(text), 3)
    )


def read_swf(path: Path, text: str, skipped: Skipped) -> list[TraceJob]:
    """The jobs of a Standard Workload Format file that ran."""
    jobs = []
    for number, fields in _swf_records(text):
        try:
            if job := _swf_job(f"{path}, line {number}", fields):
                jobs.append(job)
            else:
                skipped.reasons[_NEVER_RAN] += 1
        except InvalidInput as error:
            skipped.add_error(error)
    skipped.require_few_errors(len(jobs))
    return jobs


def _swf_records(text: str) -> Iterator[tuple[int, list[str]]]:
    for number, line in enumerate(lines_of(text), start=1):
        if fields := line.partition(";")[0].split(maxsplit=_SWF_FIELDS):
            yield number, fields


def _swf_job(where: str, fields: list[str]) -> TraceJob | None:
    """The record's job, if it ran. In this format, -1 means "not known"."""
    if len(fields) < _SWF_FIELDS:
        raise InvalidInput(f"{where}: {len(fields)} fields, but the format has {_SWF_FIELDS}")
    known = {name: fields[i] for name, i in _SWF_COLUMNS.items() if fields[i].split(".")[0] != "-1"}
    row = TableRow(where, known, ".")
    size = "processors" if "processors" in known else "requested processors"
    if not all(name in known and row.number(name) for name in ("run time", size)):
        return None
    return TraceJob(
        job_id=fields[0],
        submit_s=row.seconds("submit time"),
        runtime_s=row.seconds("run time"),
        devices=row.count(size),
        user=row.text("user"),
        queue=row.text("queue"),
        estimate_s=row.seconds("requested time") or None if "requested time" in known else None,
        name=row.text("executable"),
        where=where,
    )


def is_sacct(text: str) -> bool:
    return _sacct_header(text) is not None


def read_sacct(path: Path, text: str, skipped: Skipped) -> list[TraceJob]:
    """The ended jobs of an export, without their steps, on a clock that starts at the first.

    A job's devices are its GPUs or TPUs. Only if no job has any are they its CPUs.
    """
    found = []
    for row in _sacct_rows(path, text, skipped):
        job_id = row.text("jobid") or row.text("jobidraw")
        if "." in job_id:
            continue  # A step, such as 101.batch, runs inside its job's allocation.
        try:
            if job := _sacct_job(job_id, row):
                found.append((job, _accelerators(row)))
            else:
                skipped.reasons[_NEVER_RAN] += 1
        except InvalidInput as error:
            skipped.add_error(error)
    skipped.require_few_errors(len(found))
    jobs = [replace(job, devices=count) for job, count in found if count]
    if jobs and len(jobs) < len(found):
        skipped.reasons[_NO_ACCELERATOR] += len(found) - len(jobs)
    jobs = jobs or [job for job, _ in found]
    first = min((job.submit_s for job in jobs), default=0)
    return [replace(job, submit_s=job.submit_s - first) for job in jobs]


def _sacct_header(text: str) -> tuple[int, str, list[str]] | None:
    """The number of the header's line, its delimiter, and its columns."""
    for number, line in enumerate(islice(lines_of(text), TITLE_LINES), start=1):
        for delimiter in (*DELIMITERS, " "):
            columns = column_names(line[:10_000].split(delimiter))
            if "submit_s" in columns:
                return None
            if {"jobid", "jobidraw"} & {*columns} and {"submit", "state", "elapsed"} & {*columns}:
                return number, delimiter, columns
    return None


def _sacct_rows(path: Path, text: str, skipped: Skipped) -> Iterator[TableRow]:
    header = _sacct_header(text)
    assert header is not None
    start, delimiter, columns = header
    _check_sacct_columns(path, delimiter, {*columns})
    # sacct quotes nothing, but a spreadsheet that saved its output again quotes the header too,
    # or uses another delimiter.
    is_quoted = delimiter != "|" or text.startswith('"')
    for number, line in enumerate(islice(lines_of(text), start, None), start=start + 1):
        where = f"{path}, line {number}"
        try:
            record = next(csv.reader([line], delimiter=delimiter)) if is_quoted else line.split("|")
        except csv.Error as error:
            skipped.add_error(InvalidInput(f"{where}: {error}"))
            continue
        cells = [cell.strip() for cell in record]
        if not any(cells) or column_names(cells[:1]) == columns[:1]:
            continue  # Exports that were joined repeat the header.
        if (extra := len(cells) - len(columns)) > 0 and not is_quoted and "jobname" in columns:
            at = columns.index("jobname")  # A user may put the delimiter in a job's name.
            cells[at : at + extra + 1] = ["|".join(cells[at : at + extra + 1])]
        if len(cells) == len(columns):
            yield TableRow(where, dict(zip(columns, cells, strict=True)), ".")
        else:
            cause = f"{where}: {len(cells)} fields, but the header has {len(columns)}"
            skipped.add_error(InvalidInput(cause))


def _check_sacct_columns(path: Path, delimiter: str, columns: set[str]) -> None:
    if delimiter == " ":
        fault = "sacct cuts values short in its aligned output"
    elif "submit" not in columns:
        fault = "it has no Submit column"
    elif not ({"elapsed", "elapsedraw"} & columns or {"start", "end"} <= columns):
        fault = "it has no Elapsed column"
    elif not {"alloctres", "reqtres", *_SACCT_CPUS} & columns:
        fault = "it has no AllocTRES column"
    else:
        return
    raise InvalidInput(f"{path}: {fault}; export it with `{_SACCT_COMMAND}`")


def _sacct_job(job_id: str, row: TableRow) -> TraceJob | None:
    """The record's job, sized by its CPUs, if it ran and has ended."""
    times = {row.text(column).lower() for column in ("start", "end") if column in row.cells}
    if row.text("state").upper() in _UNFINISHED or times & {"unknown", "none", ""}:
        return None
    if "elapsedraw" in row.cells:
        runtime_s = row.seconds("elapsedraw")
    elif "elapsed" in row.cells:
        runtime_s = _slurm_duration(row, "elapsed")
    else:
        runtime_s = _timestamp(row, "end") - _timestamp(row, "start")
    if runtime_s < 0:
        raise row.error("end", "a time after the start")
    if runtime_s == 0:
        return None
    estimate_s = None  # A limit may also be a word, such as UNLIMITED.
    if _SLURM_DURATION.fullmatch(row.text("timelimit")):
        estimate_s = _slurm_duration(row, "timelimit")
    elif row.text("timelimitraw").isdecimal():
        estimate_s = 60 * row.seconds("timelimitraw")
    return TraceJob(
        job_id=job_id,
        submit_s=_timestamp(row, "submit"),
        runtime_s=runtime_s,
        devices=_cpus(row),
        user=row.text("user"),
        queue=row.text("partition"),
        estimate_s=estimate_s or None,
        name=row.text("jobname"),
        where=row.where,
    )


def _resources(row: TableRow) -> list[str]:
    held = ",".join(filter(None, map(row.text, ("alloctres", "allocgres"))))
    return (held or row.text("reqtres")).split(",")


def _cpus(row: TableRow) -> int:
    if column := next((name for name in _SACCT_CPUS if name in row.cells), None):
        return row.count(column)
    amounts = {name: amount for name, _, amount in (one.partition("=") for one in _resources(row))}
    return TableRow(row.where, amounts, ".").count("cpu")


def _accelerators(row: TableRow) -> int:
    """Slurm lists the total, or a count for each model, or both."""
    found = [match for one in _resources(row) if (match := _ACCELERATORS.fullmatch(one))]
    totals = [int(match[2]) for match in found if not match[1]]
    return max(totals) if totals else sum(int(match[2]) for match in found)


def _slurm_duration(row: TableRow, column: str) -> float:
    if not (match := _SLURM_DURATION.fullmatch(row.text(column))):
        raise row.error(column, "a duration such as 1-02:30:00")
    days, hours, minutes, seconds = map(int, match.groups("0"))
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _timestamp(row: TableRow, column: str) -> float:
    """sacct names no time zone. Only differences matter, so its times are taken as UTC."""
    if row.text(column).isdecimal():
        return row.seconds(column)
    try:
        moment = datetime.fromisoformat(row.text(column))
    except ValueError:
        raise row.error(column, "a time such as 2024-03-01T09:00:00") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
