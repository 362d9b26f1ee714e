"""What `podyard check` says. None of this needs more than one device."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import podyard
from podyard_executor.common.tool_messages import ProgramReport
from podyard_executor.tools import check
from podyard_executor.worker.forms.registry import make_plan
from podyard_proto.job import JobSpec
from podyard_proto.parsing import parse

STEP = {
    "init": lambda key: {"w": jnp.zeros((8, 6)), "count": 0},
    "step": lambda state, batch, key: (state, {"loss": batch["x"].mean()}),
    "data": [{"x": np.zeros(3, np.float32)}] * 5,
    "batch_size": 12,
}


def plan(program):
    return make_plan(program, 0)


def returns(change, metrics=None):
    return {"step": lambda state, batch, key: (change(state), metrics)}


def shards(specs):
    return {"sharding": lambda shapes, mesh: specs}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": []}, "data is empty"),
        ({"mesh": {"a": -1, "b": -1}}, "only one axis of the mesh may be -1"),
        ({"mesh": {"data": 0}}, "axis 'data' needs a whole size or -1, not 0"),
        ({"mesh": {"data": 5}}, r"batch_size \(12\) cannot be split 5 ways, over 'data'"),
        ({"batch_axes": "dta"}, "the mesh has no axis 'dta'.*data"),
        ({"distribution": {"x": "gather"}}, "no distribution 'gather'.*all_gather"),
        ({"distribution": {"y": "broadcast"}}, "the samples have no field 'y'"),
        ({"init": lambda key: {}}, "init returned no arrays"),
        (shards({"w": P()}), "sharding must return a tree like the state"),
        (shards({"w": P("model"), "count": P()}), r"state\['w'\] over 'model', not in the mesh"),
        (shards({"w": P("data", "data"), "count": None}), "over 'data' twice"),
        (shards(P("data")), r"state\['count'\] P.*, but its shape is only \(\)"),
        (shards({"w": "data", "count": None}), "a str, not a PartitionSpec"),
        (
            shards({"w": P(None, "data"), "count": P()}) | {"mesh": {"data": 4}},
            r"state\['w'\], of shape \(8, 6\), cannot be split 4 ways",
        ),
        ({"step": lambda state, batch, key: state}, r"must return \(state, metrics\), not a dict"),
        (returns(lambda s: s | {"new": 1}), r"change the state's structure, but it adds .*'new'"),
        (returns(lambda s: {"w": s["w"]}), r"it drops state\['count'\]"),
        (
            returns(lambda s: s | {"w": s["w"].T}),
            r"state\['w'\] goes in as float32\[8, 6\] and comes out as float32\[6, 8\]",
        ),
        (returns(lambda s: s | {"count": s["count"] + 0.5}), "as int32.* comes out as float32"),
        (returns(lambda s: s, {"loss": np.zeros(3)}), r"the loss must be a scalar, not shape \(3,"),
    ],
)
def test_a_step_s_mistakes(changes, message):
    with pytest.raises(podyard.InvalidInput, match=message):
        plan(podyard.Step(**STEP | changes))


@pytest.mark.parametrize(
    ("changes", "counts"),
    [
        ({}, (1, 2, 3, 4, 6, 12)),
        (shards({"w": P("data"), "count": P()}), (1, 2, 4)),
        ({"mesh": {"data": -1, "model": 2}}, (2, 4, 6, 8, 12, 24)),
        ({"mesh": {"data": -1, "model": 2}, "batch_axes": ("data", "model")}, (2, 4, 6, 12)),
        ({"mesh": {"data": 2, "m": -1}} | shards({"w": P(None, "m"), "count": P()}), (2, 4, 6, 12)),
        ({"mesh": {"data": 3}}, (3,)),
    ],
)
def test_a_step_runs_only_at_sizes_that_divide(changes, counts):
    assert plan(podyard.Step(**STEP | changes)).device_counts == counts


def test_a_step_may_use_the_mesh_and_its_axes():
    def step(state, batch, key):
        total = jax.shard_map(
            lambda x: jax.lax.psum(x.sum(), "data"), in_specs=P("data"), out_specs=P()
        )
        w = jax.lax.with_sharding_constraint(state["w"], P("data"))
        return state | {"w": w}, {"sums": {"x": podyard.Mean(total(batch["x"]), 12)}}

    assert plan(podyard.Step(**STEP | {"step": step})).metric_names == ["sums/x"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stages": []}, "stages must be a list of functions"),
        ({"partitions": 5}, r"batch_size \(32\) must be a multiple of partitions \(5\)"),
        ({"clip_norm": 0}, "clip_norm must be a number above 0"),
        ({"init": lambda key, weights: weights}, "init must return a list of 4"),
        ({"stages": [lambda p, x, k: x["y"].sum()] * 4}, r"stage 0 .* 8 samples.* has shape \(\)"),
        ({"loss": lambda output, batch: output}, r"the loss must be a scalar, not shape \(8,\)"),
        ({"optimizer": optax.clip_by_global_norm(1)}, "use the Pipeline's clip_norm"),
    ],
)
def test_a_pipeline_s_mistakes(staged, changes, message):
    with pytest.raises(podyard.InvalidInput, match=message):
        plan(dataclasses.replace(staged.program(), **changes))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"resources": {"workers": 3}}, "cannot be split 3 ways"),
        ({"resources": {"workers": 1, "devices_per_worker": 16}}, "cannot be split 16 ways"),
        ({"elastic": {"min_workers": 5, "max_workers": 7}}, "cannot be split 5 ways"),
        ({"elastic": {"min_workers": 3, "max_workers": 7}}, None),
    ],
)
def test_check_wants_a_size_in_the_job_s_range(monkeypatch, fsdp, fields, message):
    monkeypatch.setattr(check, "load_plan", lambda spec: plan(fsdp.program()))
    verdict = check.check(parse(JobSpec, {"program": "fsdp:program", "steps": 1} | fields))
    assert isinstance(verdict, ProgramReport) == (message is None)
    if message:
        assert message in verdict.reason
        assert verdict.reason.endswith("it can run on these numbers of devices: 1, 2, 4, 8")
