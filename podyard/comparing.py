"""What tells jobs apart, and which of them did best."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from podyard_proto.job_verbs import JobStatus

Mode = Literal["min", "max"]

_HIGHER_IS_BETTER = {
    *("acc", "accuracy", "auc", "auroc", "f1", "precision", "recall", "iou", "miou"),
    *("bleu", "rouge", "psnr", "return", "reward", "score"),
}


def usual_mode(metric: str) -> Mode:
    """Whether the lowest or the highest value of a metric is the best, going by its name."""
    words = set(re.split("[^a-z0-9]+", metric.lower()))
    return "max" if words & _HIGHER_IS_BETTER and not words & {"loss", "error"} else "min"


def differences(jobs: Sequence[JobStatus]) -> list[dict[str, Any]]:
    """For each job, its values of the params and swept fields that are not the same in all."""
    settings = [_settings(job) for job in jobs]
    names = dict.fromkeys(name for one in settings for name in one)
    # JSON tells 1 from true, as `==` does not.
    differing = [
        name
        for name in names
        if len({json.dumps(one[name]) if name in one else None for one in settings}) > 1
    ]
    return [{name: one[name] for name in differing if name in one} for one in settings]


def written(value: Any) -> str:
    """A param's value as a person would type it."""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _settings(job: JobStatus) -> dict[str, Any]:
    found = dict(_flat(job.params))
    for field, value in job.swept.items():
        if field.partition(".")[0] != "params":
            found[f"job.{field}" if field in job.params else field] = value
    return found


def _flat(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict) and value:
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
