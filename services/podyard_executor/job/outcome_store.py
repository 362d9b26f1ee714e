"""How jobs ended and what they saved, kept on disk until membership takes the job away.

If a job ends while membership is not listening, and the executor then restarts, the executor's next
run still reports the end.
"""

import contextlib
import logging
from collections.abc import Collection, Iterable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from podyard_proto import records
from podyard_proto.base import Value
from podyard_proto.files import KeptOutputs
from podyard_proto.hosts import OUTCOMES, Checkpoint, JobReport, WorkerReport
from podyard_proto.records import UnreadableLog
from podyard_shared import atomic

log = logging.getLogger(__name__)

#: How many of a job's newest checkpoints are remembered.
_CHECKPOINTS = 8


class StoredOutcome(Value, frozen=True):
    """One job's file: its last worker that had an outcome, and its newest checkpoints."""

    format: int = records.FORMAT
    worker: WorkerReport | None = None
    written: tuple[Checkpoint, ...] = ()
    #: As that worker's host last reported them.
    outputs: KeptOutputs | None = None
    keeping: bool = False


class Outcomes:
    """The outcomes of this host's jobs, in a folder with one JSON file for each job."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._kept: dict[str, StoredOutcome] = {}
        for path in folder.glob("*.json"):
            try:
                self._kept[path.stem] = records.decode_stored(
                    path.read_bytes(), StoredOutcome, str(path)
                )
            except (UnreadableLog, OSError) as error:
                log.error("an outcome cannot be read, so its job may run again: %s", error)

    def keep(self, report: JobReport) -> None:
        """Store whatever is new in the report: an outcome, or checkpoints."""
        before, worker = self._kept.get(report.job_id, StoredOutcome()), report.worker
        ended = worker is not None and worker.exit is not None and worker.exit.kind in OUTCOMES
        is_newer = ended and worker and worker.generation > _generation(before.worker)
        written = tuple(dict.fromkeys((*before.written, *report.written)))[-_CHECKPOINTS:]
        kept = StoredOutcome(worker=worker if is_newer else before.worker, written=written)
        if kept.worker:
            kept = replace(kept, outputs=report.outputs or before.outputs)
            kept = replace(kept, keeping=report.keeping if worker else before.keeping)
        if kept != before:
            self._kept[report.job_id] = kept
            try:
                self._write(report.job_id, msgspec.json.encode(kept))
            except OSError as error:  # It is still reported for as long as this executor lives.
                log.error("cannot keep an outcome on disk", extra={"error": str(error)})

    def complete(self, reports: Iterable[JobReport]) -> tuple[JobReport, ...]:
        """The reports, with the outcomes that an earlier run of the executor left added to them."""
        found = {report.job_id: report for report in reports}
        for job_id, kept in self._kept.items():
            report = found.get(job_id) or JobReport(job_id)
            if report.worker is None:
                written = report.written or kept.written
                found[job_id] = replace(report, worker=kept.worker, written=written)
                found[job_id] = replace(found[job_id], outputs=kept.outputs)
                if kept.keeping:
                    text = "an executor restarted before it had kept the job's outputs"
                    found[job_id] = replace(found[job_id], warnings={"outputs lost": text})
        return tuple(found.values())

    def forget_all_but(self, job_ids: Collection[str]) -> None:
        for job_id in [job_id for job_id in self._kept if job_id not in job_ids]:
            del self._kept[job_id]
            with contextlib.suppress(OSError):
                (self._folder / f"{job_id}.json").unlink()

    def _write(self, job_id: str, data: bytes) -> None:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        atomic.write(self._folder / f"{job_id}.json", data, durable=True)


def _generation(worker: WorkerReport | None) -> int:
    return worker.generation if worker else 0
