"""What a job asks of its executors beyond what the first release could do.

An executor ignores a field that it does not know. So each reports the *features* that it has, and
a job goes only where all of its own are known. Every field that is added to `JobSpec` becomes a
feature by itself, under its dotted name.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any, get_args

from msgspec import NODEFAULT, Struct, structs

from podyard_proto.job import JobSpec

#: The fields of the first release, whose executors report nothing. Never add to these.
_FIRST_FIELDS = {
    "": "name program command steps seed workdir bundle queue priority reservation estimate "
    "time_limit after retries grace resumable progress_timeout verify_every params env labels "
    "resources elastic checkpoint cache requirements tensorboard",
    "resources.": "workers devices_per_worker accelerator topology cpu_cores memory_gb "
    "device_memory_gb device_percent min_tflops min_link_gbps group placement",
    "elastic.": "min_workers max_workers initial_workers policy cooldown max_pending_scales "
    "checkpoint_on_scale redistribute_state deadline",
    "checkpoint.": "every every_steps dir keep resume_from init_from",
    "cache.": "policy size_gb",
}
#: Later fields that only choose hosts, so that an executor need not know them.
_FOR_THE_SCHEDULER = {"resources.pod", "resources.try_parts"}
#: A new kind of value in old fields. The first release would take such a URL for a local folder.
_S3 = "s3://"


def known() -> tuple[str, ...]:
    """The features that this code has."""
    return tuple(sorted([*_later_fields(), _S3]))


def used_by(spec: JobSpec) -> frozenset[str]:
    """The features that a job needs. A field that has its default is not one of them."""
    used = {name for name, default in _later_fields().items() if _is_set(spec, name, default)}
    paths = spec.checkpoint.dir, spec.checkpoint.resume_from, spec.checkpoint.init_from
    if any(path and path.startswith(_S3) for path in paths):
        used.add(_S3)
    return frozenset(used)


def _is_set(value: object, name: str, default: object) -> bool:
    for part in name.split("."):
        if value is None:
            return False
        value = getattr(value, part)
    return value != default


@cache
def _later_fields() -> dict[str, Any]:
    """The default of each field that came after the first release."""
    first = {prefix + name for prefix, names in _FIRST_FIELDS.items() for name in names.split()}
    exempt = first | _FOR_THE_SCHEDULER
    return {name: default for name, default in _fields(JobSpec, "") if name not in exempt}


def _fields(struct: type[Struct], prefix: str) -> Iterator[tuple[str, Any]]:
    for field in structs.fields(struct):
        make = field.default_factory
        yield prefix + field.name, field.default if make is NODEFAULT else make()
        for inner in (field.type, *get_args(field.type)):
            if isinstance(inner, type) and issubclass(inner, Struct):
                yield from _fields(inner, f"{prefix}{field.name}.")
