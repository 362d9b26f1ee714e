"""Compiles a job with the real TPU compiler, on a machine that needs no TPU.

    python -m podyard_executor.tools.tpu_compile TYPE SLICES < SPEC

These are the very programs that a worker runs. Nothing can be executed, so the memory that a step
takes is added up from what the compiler says of each.
"""

import json
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import jax
import msgspec
from jax.experimental import topologies

from podyard_executor.worker.devices import reduction, sum_order
from podyard_executor.worker.devices.sharding import explained
from podyard_executor.worker.faults import exit_for
from podyard_executor.worker.forms.base import TIMED_VOTES
from podyard_executor.worker.forms.loading import load_plan
from podyard_executor.worker.forms.pipeline import stages
from podyard_executor.worker.forms.pipeline.plan import PipelinePlan
from podyard_executor.worker.forms.step.plan import StepPlan
from podyard_executor.worker.forms.train.plan import TrainPlan
from podyard_proto.job import JobSpec
from podyard_proto.parsing import InvalidInput
from podyard_shared.topology.accelerators import CHIP_BOUNDS, HOST_BLOCK, Sides, Tpu, parse_slice

#: Where the compiler's name is not ours.
_NAMES = {"v5p": "v5", "v7x": "tpu7x"}
#: Their two cores are one device.
_MEGACORE = ("v4", "v5p")


def tpu_devices(tpu: Tpu, shape: Sides, slices: int = 1) -> list[Any]:
    """libtpu's own description of them, in the order in which a gang deals them partitions."""
    # Otherwise libtpu would ask the metadata service, take the host's lock, and leave logs.
    os.environ["TPU_SKIP_MDS_QUERY"] = os.environ["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "1"
    os.environ.setdefault("TPU_LOG_DIR", "disabled")
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", tpu.accelerator_type(shape))
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    described = topologies.get_topology_desc(
        f"{_NAMES.get(tpu.kind, tpu.kind)}:{tpu.format(shape)}",
        platform="tpu",
        chip_config_name="megacore" if tpu.kind in _MEGACORE else "default",
        chips_per_host_bounds=CHIP_BOUNDS[prod(shape)] if prod(shape) < 4 else HOST_BLOCK,
        num_slices=slices,
        wrap=tpu.wrap(shape),
    )
    return sorted(described.devices, key=lambda device: (device.process_index, device.id))


def compile_plan(plan: TrainPlan, devices: Sequence[Any]) -> dict[str, Any]:
    """Raises `InvalidInput` if there are too many devices, or one program alone is too large."""
    partitions = plan.program.partitions
    if len(devices) > partitions:
        raise InvalidInput(
            f"that is {len(devices)} devices, but the job has only {partitions} partitions"
        )
    lowerings: dict[str, Callable[[], Any]] = {
        name: getattr(plan, name).lower for name in ("gradient", "add", "update")
    }
    with jax.default_device(devices[0]):
        compiled = {name: _compile(name, lower) for name, lower in lowerings.items()}
    if len(devices) > 1:
        compiled["reduction"] = _compile(
            "reduction", lambda: reduction.lower(devices, partitions, plan.buckets, TIMED_VOTES)
        )
    return compiled


def memory(compiled: dict[str, Any], partitions: int, devices: int) -> dict[str, int]:
    """Bytes on the fullest device: of the state, and in all at the peak of each part of a step."""
    stats = {name: program.memory_analysis() for name, program in compiled.items()}

    def working(name: str) -> int:
        return _working(stats[name])

    # These sizes have the padding of the TPU's layouts, which can be several times the data.
    one_sum = stats["add"].output_size_in_bytes
    state = stats["update"].output_size_in_bytes
    always = state + sum(of.generated_code_size_in_bytes for of in stats.values())
    waiting = max(
        finished + _sums_waiting(node)
        for run in sum_order.deal(partitions, devices)
        for finished, node in enumerate(sum_order.subtrees(range(partitions), run))
    )
    found = {
        "state": state,
        "gradient": always + waiting * one_sum + working("gradient"),
        "update": always + one_sum + working("update"),
    }
    if "reduction" in stats:
        sums = stats["reduction"].argument_size_in_bytes
        found["reduction"] = always + sums + working("reduction")
    return found


def step_memory(plan: StepPlan, devices: Sequence[Any]) -> dict[str, int]:
    with explained(plan.device_counts):
        layout = plan.arrangement.on(devices)
    step = _compile("step", lambda: plan.lower(layout)).memory_analysis()
    peak = step.argument_size_in_bytes + step.generated_code_size_in_bytes + _working(step)
    return {"state": step.alias_size_in_bytes, "step": peak}


def pipeline_memory(plan: PipelinePlan, devices: Sequence[Any]) -> dict[str, int]:
    """Of the fullest stage. It is fullest as the backward pass begins, or in the update."""
    with explained(plan.device_counts):
        groups = plan.groups(devices)
    found = []
    for group in groups:
        stats = {
            name: _compile(
                f"stage {group.stages.start}", partial(group.lower, name)
            ).memory_analysis()
            for name in stages.PROGRAMS
        }
        sums = stats["backward"].alias_size_in_bytes
        held = stats["update"].output_size_in_bytes
        held += sum(of.generated_code_size_in_bytes for of in stats.values())
        kept = sum(x.size * x.dtype.itemsize for x in group.inputs) // len(group.devices)
        passing = max(_working(stats[name]) for name in ("forward", "backward"))
        peak = max(kept * plan.program.partitions + passing, _working(stats["update"]))
        found.append(
            {"state": stats["update"].output_size_in_bytes - sums, "pipeline": held + peak}
        )
    return max(found, key=lambda used: used["pipeline"])


def report(spec: JobSpec, name: str, slices: int) -> dict[str, object]:
    tpu, shape = parse_slice(name)
    plan = load_plan(spec)
    if not isinstance(plan, TrainPlan | StepPlan | PipelinePlan):
        raise InvalidInput("--compile takes a podyard.Train, Step or Pipeline program")
    facts = plan.check(spec)
    devices = tpu_devices(tpu, shape, slices)
    if isinstance(plan, TrainPlan):
        used = memory(compile_plan(plan, devices), plan.program.partitions, len(devices))
    elif isinstance(plan, StepPlan):
        used = step_memory(plan, devices)
    else:
        used = pipeline_memory(plan, devices)
    limit = getattr(devices[0], "device_memory_bytes_limit", None)
    each = tpu.devices_per_chip
    compiled = {
        "accelerator": tpu.kind,
        "topology": tpu.format(shape),
        "slices": slices,
        "devices": len(devices),
        "bytes_per_chip": {part: size * each for part, size in used.items()},
        "peak_bytes_per_chip": max(used.values()) * each,
        "limit_bytes_per_chip": limit * each if limit else int(tpu.memory_gb * 2**30),
    }
    parameters = sum(prod(leaf.shape) for leaf in plan.param_leaves)
    return {"parameters": parameters, **facts, "compiled": compiled}


def _compile(name: str, lower: Callable[[], Any]) -> Any:
    try:
        return lower().compile()
    except jax.errors.JaxRuntimeError as error:
        if not str(error).startswith("RESOURCE_EXHAUSTED"):
            raise
        said = str(error).removeprefix("RESOURCE_EXHAUSTED: ").partition("\n")[0]
        raise InvalidInput(f"its {name} alone does not fit in a chip's memory: {said}") from None


def _working(of: Any) -> int:
    """The bytes that a program needs beyond its arguments."""
    return int(of.output_size_in_bytes - of.alias_size_in_bytes + of.temp_size_in_bytes)


def _sums_waiting(node: range) -> int:
    """The most sums that wait for their other half while a partition under `node` is computed."""
    return sum_order.total(node, lambda _: 0, lambda left, right: max(left, right + 1))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    job = msgspec.json.decode(sys.stdin.buffer.read(), type=JobSpec)
    try:
        verdict = {"ok": True, "message": "", **report(job, sys.argv[1], int(sys.argv[2]))}
    except (Exception, SystemExit) as failure:
        verdict = {"ok": False, "message": exit_for(failure).detail}
    print("\n" + json.dumps(verdict))
