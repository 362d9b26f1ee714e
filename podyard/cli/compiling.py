"""`podyard check --compile`: what to compile for, and what to make of the result."""

import importlib.util
from collections.abc import Iterator
from typing import Any

from podyard_proto.job import JobSpec
from podyard_proto.parsing import InvalidInput
from podyard_shared.topology.accelerators import parse_slice

_MOST_SLICES = 256
_ADVICE = {
    "gradient": "more partitions make each one smaller, and jax.checkpoint keeps fewer activations",
    "reduction": "every chip holds the whole state, so it needs a TPU with more memory",
    "update": "every chip holds the whole state, so it needs a TPU with more memory",
    "step": "shard more of the state, use more chips, or keep fewer activations (jax.checkpoint)",
    "pipeline": "split the largest stage, or use more partitions",
}


def compiler(spec: JobSpec, target: str | None, slices: int) -> list[str]:
    """The module that compiles the job, and its arguments."""
    asked = spec.resources
    if spec.program is None:
        raise InvalidInput("only a program can be compiled, and this job is a command")
    if target is None and not (asked.accelerator and asked.topology):
        raise InvalidInput(
            "say what to compile for: --for v5e-16, or the job's accelerator and topology"
        )
    target = target or f"{asked.accelerator}-{asked.topology}"
    tpu, _ = parse_slice(target)
    if not 1 <= slices <= _MOST_SLICES:
        raise InvalidInput(f"--slices must be from 1 to {_MOST_SLICES}, not {slices}")
    if slices > 1 and not tpu.multi_slice:
        raise InvalidInput(f"a job on {tpu.kind} cannot have several slices")
    if importlib.util.find_spec("libtpu") is None:
        raise InvalidInput("compiling for a TPU needs libtpu: pip install 'podyard[tpu]'")
    return ["podyard_executor.tools.tpu_compile", target, str(slices)]


def require_fit(compiled: dict[str, Any]) -> None:
    if compiled["peak_bytes_per_chip"] > compiled["limit_bytes_per_chip"]:
        parts = compiled["bytes_per_chip"]
        # If even the update is too large, smaller partitions would not help.
        part = "update" if parts.get("update", 0) > compiled["limit_bytes_per_chip"] else None
        advice = _ADVICE[part or max(parts, key=parts.get)]
        lines = "\n".join(describe(compiled))
        raise InvalidInput(f"the job does not fit in a chip's memory: {advice}\n{lines}")


def describe(compiled: dict[str, Any]) -> Iterator[str]:
    slices, parts = compiled["slices"], compiled["bytes_per_chip"]
    peak, limit = compiled["peak_bytes_per_chip"], compiled["limit_bytes_per_chip"]
    where = f"{compiled['accelerator']} {compiled['topology']}"
    where = where if slices == 1 else f"{slices} slices of {where}"
    yield f"  compiles for {where}: {compiled['devices']} device{'s' * (compiled['devices'] > 1)}"
    yield f"  memory per chip: {_size(peak)} of {_size(limit)} ({peak / limit:.0%})"
    yield f"    parameters and optimizer state: {_size(parts['state'])}"
    for part in _ADVICE:
        if part in parts:
            yield f"    in all, during the {part}: {_size(parts[part])}"


def _size(size: int) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
