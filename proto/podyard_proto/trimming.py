"""Cutting what a job says down to the limits, so that any message can carry it.

An executor trims what it sends, and a service trims again what it hears. Trimming twice changes
nothing more.
"""

from itertools import islice

import msgspec
from msgspec.structs import replace

from podyard_proto import limits
from podyard_proto.files import KeptOutputs
from podyard_proto.hosts import JobReport

Metrics = dict[str, float | None]

_CUT = " [...] "
_WARNINGS = 20
_TOPIC_CHARS = 100
#: The most numbers of devices that a program may list as usable; the smallest are kept.
_DEVICE_COUNTS = 10_000
_PINS = 3000
_PATH_CHARS = 1000


def trim_text(text: str, most: int = limits.REASON_CHARS) -> str:
    """At most `most` characters that JSON can carry. A mark stands where the middle was cut out."""
    if len(text) > most:
        half = (most - len(_CUT)) // 2
        text = text[:half] + _CUT + text[-half:]
    return text.encode(errors="replace").decode()  # A file's name may hold a lone surrogate.


def trim_metrics(metrics: Metrics) -> Metrics:
    """The metrics that fit, `loss` before any other. No name is cut, since two might then merge."""
    few = len(metrics) <= limits.METRICS
    if few and len(msgspec.json.encode(list(metrics))) <= limits.METRIC_NAMES_BYTES:
        return metrics
    kept: Metrics = {}
    room = limits.METRIC_NAMES_BYTES - 1
    for name in sorted(metrics, key=lambda name: name != "loss"):
        size = len(msgspec.json.encode(name)) + 1
        if size <= room and len(kept) < limits.METRICS:
            kept[name] = metrics[name]
            room -= size
    return kept


def trim_report(report: JobReport) -> JobReport:
    """A job's entry in a heartbeat, within the limits. If metrics are left out, it warns."""
    warnings = {
        topic[:_TOPIC_CHARS]: trim_text(text, limits.WARNING_CHARS)
        for topic, text in islice(report.warnings.items(), _WARNINGS)
    }
    if worker := report.worker:
        metrics = trim_metrics(worker.metrics)
        if len(metrics) < len(worker.metrics):
            warnings = {"metrics": _left_out(len(metrics), len(worker.metrics))} | warnings
        exit = worker.exit and replace(worker.exit, detail=trim_text(worker.exit.detail))
        worker = replace(worker, metrics=metrics, exit=exit)
    return replace(
        report,
        worker=worker,
        warnings=warnings,
        max_devices=report.max_devices and min(report.max_devices, 2**31 - 1),
        device_counts=report.device_counts[:_DEVICE_COUNTS],
        pins=tuple(pin[:_TOPIC_CHARS] for pin in report.pins[:_PINS]),
        install_error=trim_text(report.install_error),
        outputs=report.outputs and _trim_outputs(report.outputs),
        save_error=trim_text(report.save_error, limits.WARNING_CHARS),
    )


def _trim_outputs(kept: KeptOutputs) -> KeptOutputs:
    files = tuple(
        replace(one, path=one.path[:_PATH_CHARS]) for one in kept.files[: limits.LISTED_OUTPUTS]
    )
    left_out = trim_text(kept.left_out, limits.WARNING_CHARS)
    return replace(kept, files=files, more=kept.more or files != kept.files, left_out=left_out)


def _left_out(kept: int, total: int) -> str:
    return (
        f"the status shows {kept:,} of the job's {total:,} metrics: it has room for "
        f"{limits.METRICS}, whose names take {limits.METRIC_NAMES_BYTES // limits.KIB} KiB in all"
    )
