"""Jobs, hosts and their output in words."""

from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import asdict, astuple

from podyard.cli.output import FAILED, print_json, say
from podyard.comparing import written
from podyard_proto.accounting import Goodput
from podyard_proto.host_verbs import HostStatus
from podyard_proto.job_verbs import Estimate, JobStatus
from podyard_proto.output import Line
from podyard_proto.parsing import format_duration

_PAIRS_CHARS = 500
#: Said where a job has no outputs, since a young one may only not have copied them yet.
OUTPUTS_HINT = "Files that a job writes in its folder are kept every few minutes, and at its end."
_LOSSES = {
    "startup_s": "start-up",
    "compile_s": "compile",
    "data_s": "waiting for data",
    "saving_s": "snapshots and checkpoints",
    "repeated_s": "repeated steps",
    "recovery_s": "recovery",
}


def print_status(status: JobStatus, json: bool) -> None:
    if json:
        print_json(status)
        return
    workers = ", ".join(f"{w.host} (pid {w.pid or '-'}, {w.state})" for w in status.workers)
    rows = [
        ("job", f"{status.job_id} ({status.name})"),
        ("state", status.state),
        ("reason", status.reason),
        ("sweep", status.sweep and f"{status.sweep} ({_pairs(status.swept)})"),
        ("params", _pairs(status.params)),
        ("labels", _pairs(status.labels)),
        ("starts in", start_time(status)),
        ("step", steps_done(status)),
        ("metrics", metrics_line(status.metrics)),
        ("ends in", _duration(status.finish_eta_s) if status.ended_at is None else ""),
        ("run time", run_time(status)),
        ("goodput", goodput_lines(status.goodput)),
        ("generation", str(status.generation or "")),
        ("workers", workers),
        ("checkpoint", status.checkpoint or ""),
        ("best", status.best_checkpoint or ""),
        ("outputs", outputs_lines(status)),
        *(("warning", warning) for warning in status.warnings),
    ]
    for label, text in rows:
        if text:
            say(f"{label:<12}" + text.rstrip().replace("\n", "\n" + " " * 12))


def print_order(status: JobStatus, json: bool, text: str) -> None:
    """Confirm a pause, resume or scale with `text`. The status does not show its effect yet."""
    if json:
        print_json(status)
    else:
        say(f"{status.job_id} {text}")


def print_host(host: HostStatus, json: bool) -> None:
    if json:
        print_json(host)
    else:
        jobs = f"; it holds {', '.join(host.jobs)}" if host.jobs else ""
        say(f"{host.host} is {host.shown_state}{jobs}")


def exit_code(*statuses: JobStatus) -> int:
    return 0 if all(status.state == "completed" for status in statuses) else FAILED


def steps_done(status: JobStatus) -> str:
    return f"{status.step}/{status.steps}" if status.steps else str(status.step or "")


def run_time(status: JobStatus) -> str:
    return "" if status.started_at is None else format_duration(status.run_time_s)


def productive_share(goodput: Goodput) -> float | None:
    whole = sum(astuple(goodput))
    return goodput.productive_s / whole if whole else None


def noticeable_parts(goodput: Goodput) -> dict[str, float]:
    """The seconds by field, less the parts that are too small to show as a time or as a share."""
    least = min(0.05, sum(astuple(goodput)) / 100)
    return {field: seconds for field, seconds in asdict(goodput).items() if seconds > least}


def goodput_lines(goodput: Goodput) -> str:
    if not (whole := sum(astuple(goodput))):
        return ""
    parts = {"productive": goodput.productive_s}
    spent = noticeable_parts(goodput)
    parts |= {name: spent[field] for field, name in _LOSSES.items() if field in spent}
    return "\n".join(
        f"{seconds / whole:4.0%}  {name} ({format_duration(seconds)})"
        for name, seconds in parts.items()
    )


def outputs_lines(status: JobStatus, most: int = 20) -> str:
    """The job's first outputs with their sizes, one to a line."""
    lines = [
        f"{path}  ({size:,} bytes)".replace("\n", "\\n") for path, size in status.outputs.items()
    ]
    if status.more_outputs or len(lines) > most:
        lines[most:] = ["and more"]
    return "\n".join(lines)


def print_outputs(status: JobStatus, *, is_temporary: bool) -> None:
    """Say what a job has made, and how to get it. Nothing can be fetched once a cluster is gone."""
    if not (lines := outputs_lines(status, most=5)):
        return
    where = f"podyard fetch {status.job_id}"
    if is_temporary and status.outputs_dir:
        folders = [path for path in Path(status.outputs_dir).glob("rank-*") if path.is_dir()]
        where = str(folders[0]) if len(folders) == 1 else status.outputs_dir
    say(f"outputs: {where}\n  " + lines.replace("\n", "\n  "))


def start_time(forecast: JobStatus | Estimate) -> str:
    """Such as "4m (80%: 2m to 9m)"; empty if there is no forecast."""
    low, high = _duration(forecast.start_eta_low_s), _duration(forecast.start_eta_high_s)
    return _duration(forecast.start_eta_s) + (f" (80%: {low} to {high})" if low != high else "")


def print_estimate(estimate: Estimate, json: bool) -> None:
    if json:
        print_json(estimate)
        return
    if estimate.start_eta_s is None:
        say("would wait, for a time that cannot be told")
    else:
        say(f"would start in {start_time(estimate)}" if estimate.start_eta_s else "would start now")
    if estimate.finish_eta_s is not None:
        say(f"would finish in {format_duration(estimate.finish_eta_s)}")
    if estimate.reason:
        say(f"reason: {estimate.reason}")


def metrics_line(metrics: Mapping[str, float | None]) -> str:
    """A job's metrics on one line, with the loss first."""
    ordered = sorted(metrics.items(), key=lambda item: item[0] != "loss")
    return "  ".join(
        f"{name} {'not finite' if value is None else f'{value:.4g}'}" for name, value in ordered
    )


def log_line(line: Line) -> str:
    source = line.host if line.rank is None else f"rank {line.rank}"
    # A progress bar redraws itself after a carriage return; show where it ended.
    text = line.text.rstrip("\r").rpartition("\r")[2]
    return f"[{source}] {'podyard: ' if line.stream == 'podyard' else ''}{text}"


def _pairs(table: Mapping[str, object]) -> str:
    text = " ".join(f"{name}={written(value)}" for name, value in table.items())
    return text if len(text) <= _PAIRS_CHARS else f"{text[:_PAIRS_CHARS]}... (--json has all)"


def _duration(seconds: float | None) -> str:
    return "" if seconds is None else format_duration(seconds)
