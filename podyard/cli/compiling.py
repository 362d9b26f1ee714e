"""`podyard check --compile`: what to compile for, and what to make of the result."""

import importlib.util
from collections.abc import Iterator

from podyard_executor.common.tool_messages import CompileFor, CompileReport
from podyard_proto.job import JobSpec
from podyard_proto.parsing import InvalidInput
from podyard_shared.topology.accelerators import parse_slice
from podyard_shared.wording import counted

_MOST_SLICES = 256
#: What to do about a job that does not fit, by the phase of its step that takes most memory.
_ADVICE = {
    "gradient": "more partitions make each one smaller, and jax.checkpoint keeps fewer activations",
    "reduction": "every chip holds the whole state, so it needs a TPU with more memory",
    "update": "every chip holds the whole state, so it needs a TPU with more memory",
    "step": "shard more of the state, use more chips, or keep fewer activations (jax.checkpoint)",
    "pipeline": "split the largest stage, or use more partitions",
}


def question(spec: JobSpec, target: str | None, slices: int) -> CompileFor:
    """What to ask of the `tpu_compile` tool. Raises `InvalidInput` if it could not be answered."""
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
    return CompileFor(spec, target, slices)


def require_fit(compiled: CompileReport) -> None:
    """Raises `InvalidInput`, with advice, if the job needs more memory than a chip has."""
    phases, limit = compiled.bytes_per_chip, compiled.limit_bytes_per_chip
    if compiled.peak_bytes_per_chip > limit:
        # If even the update is too large, smaller partitions would not help.
        worst = "update" if phases.get("update", 0) > limit else max(phases, key=phases.__getitem__)
        lines = "\n".join(describe(compiled))
        raise InvalidInput(f"the job does not fit in a chip's memory: {_ADVICE[worst]}\n{lines}")


def describe(compiled: CompileReport) -> Iterator[str]:
    """The report as lines for the terminal."""
    slices, phases = compiled.slices, compiled.bytes_per_chip
    peak, limit = compiled.peak_bytes_per_chip, compiled.limit_bytes_per_chip
    where = f"{compiled.accelerator} {compiled.topology}"
    where = where if slices == 1 else f"{slices} slices of {where}"
    yield f"  compiles for {where}: {counted(compiled.devices, 'device')}"
    yield f"  memory per chip: {_size(peak)} of {_size(limit)} ({peak / limit:.0%})"
    yield f"    parameters and optimizer state: {_size(phases['state'])}"
    for phase in _ADVICE:
        if phase in phases:
            yield f"    in all, during the {phase}: {_size(phases[phase])}"
    if slices > 1:
        crossing = _size(compiled.bytes_between_slices_per_chip)
        yield f"  sent between slices in a step, per chip: {crossing}"


def _size(size: int) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
