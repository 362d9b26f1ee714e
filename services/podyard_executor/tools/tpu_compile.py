"""For `podyard check --compile`: compiles a job with the real TPU compiler, with no TPU at hand.

These are the very programs that a worker runs. Nothing can be executed, so the memory that a step
takes is added up from what the compiler says of each.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol, cast

import jax

from podyard_executor.common.tool_messages import (
    CompileFor,
    CompileReport,
    ProgramRefused,
    ProgramReport,
)
from podyard_executor.tools import request_loop
from podyard_executor.tools.check import count_parameters
from podyard_executor.tools.slice_traffic import bytes_between_slices
from podyard_executor.worker.devices import reduction, sum_order
from podyard_executor.worker.devices.deviceless_tpu import tpu_devices
from podyard_executor.worker.devices.sharding import listing_device_counts
from podyard_executor.worker.exit_reasons import exit_for
from podyard_executor.worker.forms.base import TIMED_VOTES
from podyard_executor.worker.forms.pipeline import stages
from podyard_executor.worker.forms.pipeline.plan import PipelinePlan
from podyard_executor.worker.forms.program_import import load_plan
from podyard_executor.worker.forms.step.plan import StepPlan
from podyard_executor.worker.forms.train.plan import PROGRAMS, TrainPlan
from podyard_proto.job import JobSpec
from podyard_proto.parsing import InvalidInput
from podyard_shared.topology.accelerators import parse_slice


class _MemoryStats(Protocol):
    """What the compiler tells of one program's memory. JAX exports no name for this type."""

    argument_size_in_bytes: int
    output_size_in_bytes: int
    #: The part of the output that reuses donated arguments.
    alias_size_in_bytes: int
    temp_size_in_bytes: int
    generated_code_size_in_bytes: int


def compile_plan(
    plan: TrainPlan, devices: Sequence[jax.Device], levels: Sequence[int] = ()
) -> dict[str, jax.stages.Compiled]:
    """A `Train` job's programs, by name. `levels` are for devices that stand in for a TPU's.

    Raises `InvalidInput` if there are too many devices, or one program alone is too large.
    """
    partitions = plan.program.partitions
    if len(devices) > partitions:
        raise InvalidInput(
            f"that is {len(devices)} devices, but the job has only {partitions} partitions"
        )
    with jax.default_device(devices[0]):
        compiled = {name: _compile(name, getattr(plan, name).lower) for name in PROGRAMS}
    if len(devices) > 1:
        mesh = reduction.mesh_of(devices, levels)
        runs = sum_order.even_runs(partitions, len(devices))
        lower = partial(reduction.lower, mesh, runs, plan.buckets, TIMED_VOTES, exact=plan.exact)
        compiled["reduction"] = _compile("reduction", lower)
    return compiled


def sums_held(partitions: int, devices: int, *, exact: bool) -> int:
    """The most sums that a device needs at once. It keeps their memory from step to step."""
    runs = sum_order.even_runs(partitions, devices)
    if not exact:
        return min(max(map(len, runs)), 2)
    # While a device works on one subtree, it also holds the sums of those that it has finished.
    return max(
        finished + _sums_waiting(node) + 1
        for run in runs
        for finished, node in enumerate(sum_order.subtrees(range(partitions), run))
    )


def train_memory(
    plan: TrainPlan, compiled: Mapping[str, jax.stages.Compiled], devices: int
) -> dict[str, int]:
    """The fullest device's bytes: for the state, and in all at the peak of each phase of a step."""
    stats = {name: _stats(program) for name, program in compiled.items()}
    frozen = sum(leaf.nbytes for leaf in plan.frozen.split(plan.param_leaves)[1])
    # These sizes have the padding of the TPU's layouts, which can be several times the data.
    state = stats["update"].output_size_in_bytes + frozen
    sums = sums_held(plan.program.partitions, devices, exact=plan.exact)
    always = state + sums * stats["add"].output_size_in_bytes
    always += sum(each.generated_code_size_in_bytes for each in stats.values())
    phases = (name for name in stats if name != "add")
    return {"state": state} | {name: always + _working(stats[name]) for name in phases}


def peak_bytes(program: jax.stages.Compiled) -> int:
    """All that a device holds while it runs a program that is a whole step."""
    stats = _stats(program)
    return stats.argument_size_in_bytes + stats.generated_code_size_in_bytes + _working(stats)


def pipeline_memory(plan: PipelinePlan, devices: Sequence[jax.Device]) -> dict[str, int]:
    """As `train_memory`, for the fullest stage. Its peak is in the update or the backward pass."""
    with listing_device_counts(plan.device_counts):
        groups = plan.groups(devices)
    found = []
    for group in groups:
        stats = {
            name: _stats(_compile(f"stage {group.stages.start}", partial(group.lower, name)))
            for name in stages.PROGRAMS
        }
        sums = stats["backward"].alias_size_in_bytes
        held = stats["update"].output_size_in_bytes
        held += sum(each.generated_code_size_in_bytes for each in stats.values())
        # As the backward pass begins, the stage still holds its inputs of every partition.
        inputs = sum(x.size * x.dtype.itemsize for x in group.inputs) // len(group.devices)
        passing = max(_working(stats[name]) for name in ("forward", "backward"))
        peak = max(inputs * plan.program.partitions + passing, _working(stats["update"]))
        found.append(
            {"state": stats["update"].output_size_in_bytes - sums, "pipeline": held + peak}
        )
    return max(found, key=lambda used: used["pipeline"])


def answer(question: CompileFor) -> ProgramReport | ProgramRefused:
    try:
        return _report(question.spec, question.target, question.slices)
    except (Exception, SystemExit) as error:
        return ProgramRefused(exit_for(error).detail)


def _report(spec: JobSpec, target: str, slices: int) -> ProgramReport:
    tpu, shape = parse_slice(target)
    plan = load_plan(spec)
    if not isinstance(plan, TrainPlan | StepPlan | PipelinePlan):
        raise InvalidInput("--compile takes a podyard.Train, Step or Pipeline program")
    details = plan.check(spec)
    devices = tpu_devices(tpu, shape, slices)
    crossing = 0
    if isinstance(plan, TrainPlan):
        programs = compile_plan(plan, devices)
        used = train_memory(plan, programs, len(devices))
        if "reduction" in programs:
            crossing = _between_slices(programs["reduction"], devices)
    elif isinstance(plan, StepPlan):
        with listing_device_counts(plan.device_counts):
            layout = plan.mesh_spec.on(devices)
        step = _compile("step", lambda: plan.lower(layout))
        used = {"state": _stats(step).alias_size_in_bytes, "step": peak_bytes(step)}
        crossing = _between_slices(step, list(layout.mesh.devices.flat))
    else:
        used = pipeline_memory(plan, devices)  # It has only one slice.
    limit = getattr(devices[0], "device_memory_bytes_limit", None)
    per_chip = tpu.devices_per_chip
    compiled = CompileReport(
        accelerator=tpu.kind,
        topology=tpu.format(shape),
        slices=slices,
        devices=len(devices),
        bytes_per_chip={phase: size * per_chip for phase, size in used.items()},
        peak_bytes_per_chip=max(used.values()) * per_chip,
        limit_bytes_per_chip=limit * per_chip if limit else int(tpu.memory_gb * 2**30),
        bytes_between_slices_per_chip=crossing * per_chip,
    )
    return ProgramReport(count_parameters(plan), details, compiled=compiled)


def _between_slices(program: jax.stages.Compiled, devices: Sequence[jax.Device]) -> int:
    slice_of = [getattr(device, "slice_index", 0) for device in devices]
    return bytes_between_slices(program.as_text() or "", slice_of)


def _compile(name: str, lower: Callable[[], jax.stages.Lowered]) -> jax.stages.Compiled:
    try:
        return lower().compile()
    except jax.errors.JaxRuntimeError as error:
        if not str(error).startswith("RESOURCE_EXHAUSTED"):
            raise
        said = str(error).removeprefix("RESOURCE_EXHAUSTED: ").partition("\n")[0]
        raise InvalidInput(f"its {name} alone does not fit in a chip's memory: {said}") from None


def _stats(program: jax.stages.Compiled) -> _MemoryStats:
    return cast(_MemoryStats, program.memory_analysis())


def _working(stats: _MemoryStats) -> int:
    """The bytes that a program needs beyond its arguments."""
    return stats.output_size_in_bytes - stats.alias_size_in_bytes + stats.temp_size_in_bytes


def _sums_waiting(node: range) -> int:
    """The most sums that wait for their other half while a partition under `node` is computed."""
    return sum_order.total(node, lambda _: 0, lambda left, right: max(left, right + 1))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    request_loop.serve(CompileFor, answer)
