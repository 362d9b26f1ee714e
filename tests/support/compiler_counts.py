"""What a compiler counts for Podyard's programs, as ratios to the same step written plainly.

The devices are libtpu's descriptions, or CPUs that stand in for them. Nothing is run.
"""

import dataclasses
import math
import runpy
from typing import NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import podyard
from podyard_executor.tools import tpu_compile
from podyard_executor.tools.slice_traffic import bytes_between_slices
from podyard_executor.worker.forms.registry import make_plan
from support.paths import ROOT

ROWS_PER_DEVICE = 8


class TrainRatios(NamedTuple):
    parameters: int
    memory: float
    #: `None` on one slice.
    bytes_between_slices: float | None


class StepRatios(NamedTuple):
    parameters: int
    memory: float
    bytes_accessed: float


def train_ratios(devices, width, layers, slices=1, levels=(), exact=True):
    """`Train`, with a partition for each device, against one `shard_map` with a `pmean`."""
    model = dataclasses.replace(_transformer(width, layers, len(devices)), exact=exact)
    plan = make_plan(model, 0)
    ours = tpu_compile.compile_plan(plan, devices, levels)

    mesh = Mesh(np.reshape(np.array(devices), (slices, -1)), ("slices", "chips"))
    whole, split = PartitionSpec(), PartitionSpec(mesh.axis_names)
    init, step = _plain(model, lambda tree: jax.lax.pmean(tree, mesh.axis_names))
    mapped = jax.shard_map(
        step, mesh=mesh, in_specs=(whole, split, whole), out_specs=whole, check_vma=False
    )
    shardings = [NamedSharding(mesh, spec) for spec in (whole, split, whole)]
    jitted = jax.jit(mapped, donate_argnums=0, in_shardings=shardings)
    plain = jitted.lower(*_arguments(model, init)).compile()

    memory = max(tpu_compile.train_memory(plan, ours, len(devices)).values())
    slice_of = np.repeat(range(slices), len(devices) // slices).tolist()
    sent, plainly = (
        bytes_between_slices(program.as_text(), slice_of) for program in (ours["reduction"], plain)
    )
    return TrainRatios(
        _count(model),
        memory / tpu_compile.peak_bytes(plain),
        sent / plainly if slices > 1 else None,
    )


def step_ratios(devices, width, layers):
    """A `Step` with FSDP, against its bare function under `jax.jit` with the same shardings."""

    def by_longest_axis(x):
        return PartitionSpec(*[None] * np.argmax(x.shape), "data") if x.ndim else PartitionSpec()

    def fsdp(shapes, mesh):
        return jax.tree.map(by_longest_axis, shapes)

    model = _transformer(width, layers, len(devices))
    init, step = _plain(model, lambda tree: tree)
    program = podyard.Step(
        init=init, step=step, data=model.data, batch_size=model.batch_size, sharding=fsdp
    )
    plan = make_plan(program, 0)
    layout = plan.mesh_spec.on(devices)
    ours = plan.lower(layout).compile()

    arguments = _arguments(model, init)
    state = jax.tree.unflatten(jax.tree.structure(arguments[0]), layout.shardings)
    jitted = jax.jit(
        step,
        donate_argnums=0,
        in_shardings=(state, layout.batch, layout.replicated),
        out_shardings=(state, layout.replicated),
    )
    with jax.set_mesh(layout.mesh):
        bare = jitted.lower(*arguments).compile()
    return StepRatios(
        _count(model),
        tpu_compile.peak_bytes(ours) / tpu_compile.peak_bytes(bare),
        ours.cost_analysis()["bytes accessed"] / bare.cost_analysis()["bytes accessed"],
    )


def _transformer(width, layers, devices):
    example = runpy.run_path(str(ROOT / "examples" / "tiny-gpt" / "train.py"))
    model = example["program"](width=width, layers=layers)
    return dataclasses.replace(model, batch_size=ROWS_PER_DEVICE * devices, partitions=devices)


def _plain(model, average):
    def init(key):
        params = model.init(key)
        return params, model.optimizer.init(params)

    def step(state, batch, key):
        params, opt_state = state
        differentiate = jax.value_and_grad(model.loss, has_aux=True)
        (loss, metrics), gradients = average(differentiate(params, batch, key))
        updates, opt_state = model.optimizer.update(gradients, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), {"loss": loss, **metrics}

    return init, step


def _arguments(model, init):
    key, row = jax.eval_shape(jax.random.key, 0), model.data[0]
    batch = jax.ShapeDtypeStruct((model.batch_size, *row.shape), row.dtype)
    return jax.eval_shape(init, key), batch, key


def _count(model):
    shapes = jax.eval_shape(model.init, jax.eval_shape(jax.random.key, 0))
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(shapes))
