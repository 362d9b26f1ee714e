"""Each of these is found by loading the program and reading a batch, as `podyard check` does."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import podyard
from podyard import Map, Mean, Train
from podyard_executor.worker.restore import check_origin
from podyard_proto.job import Checkpointing, JobSpec
from support.solo import Solo, plan_of

DATA = [{"x": np.ones(3, np.float32), "y": 1}] * 8


def train(**options):
    usual = {
        "init": lambda key: jnp.zeros(3),
        "loss": lambda params, batch, key: (batch["x"] @ params).mean(),
        "optimizer": optax.sgd(0.1),
    }
    return Train(**usual | {"data": DATA, "batch_size": 8, "partitions": 2} | options)


def mutable(result):
    return train(
        mutable=True,
        init=lambda key: (jnp.zeros(3), {"mean": jnp.zeros(3)}),
        loss=lambda params, state, batch, key: result(params.sum(), state),
    )


def counter(first, advance):
    return train(
        mutable=True,
        init=lambda key: (jnp.zeros(3), first),
        loss=lambda params, state, batch, key: (params.sum(), {}, advance(state)),
    )


def mapping(**options):
    usual = {"fn": lambda _, batch: {"y": batch["y"]}, "data": DATA, "batch_size": 16}
    return Map(**usual | options)


class Endless:
    def __len__(self):
        return 2**63 - 1

    def __getitem__(self, index):
        return DATA[0]


MISTAKES = {
    "batch_size (8) must be a multiple of partitions (3)": lambda: train(partitions=3),
    "batch_size (16) must be a multiple of partitions (5)": lambda: mapping(partitions=5),
    "data is empty": lambda: mapping(data=[]),
    "data needs __len__ and __getitem__, which a list_iterator": lambda: train(data=iter(DATA)),
    "sample 7 has an array ['x'] of shape (2,) where sample 0 has (3,); pad": lambda: train(
        data=[*DATA[1:], {"x": np.ones(2), "y": 1}]
    ),
    "sample 8 has float64 where sample 0 has int32": lambda: mapping(
        data=[*DATA, DATA[0] | {"y": 0.5}]
    ),
    "samples must hold numbers, but sample 0 holds": lambda: mapping(data=["some text"]),
    "the loss must be a scalar, not shape (4,)": lambda: train(loss=lambda p, b, k: b["x"] @ p),
    "Counters and keys belong in the state of mutable=True": lambda: train(init=lambda key: key),
    "with mutable=True, init must return (params, state)": lambda: train(mutable=True),
    "must return (loss, metrics, state)": lambda: mutable(lambda loss, state: (loss, state)),
    "state['mean'] has shape (3,) in what init returns, but has shape ()": lambda: mutable(
        lambda loss, state: (loss, {}, {"mean": loss})
    ),
    "state['new'] is missing in what init returns": lambda: mutable(
        lambda loss, state: (loss, {}, state | {"new": loss})
    ),
    "state starts as int32 but becomes float32": lambda: counter(0, lambda n: n + 0.5),
    "state starts as int8 but becomes int32": lambda: counter(
        np.int8(0), lambda n: n + np.int32(1)
    ),
    "opt_state starts as int32 but becomes float32": lambda: train(
        optimizer=optax.GradientTransformation(lambda _: 0, lambda g, n, _: (g, n + g.sum()))
    ),
    "fn must return one row for each sample, but for 2 samples its output has shape ()": (
        lambda: mapping(fn=lambda _, batch: batch["y"].sum())
    ),
    "a total of shape (2,) but a weight of shape (2, 3)": lambda: mapping(
        fn=lambda _, batch: Mean(batch["y"], batch["x"])
    ),
    "there is no aggregate 'averge'; did you mean 'average'": lambda: mapping(aggregate="averge"),
    "aggregate is {'z': 'sum'}, which does not match fn's {'y': '...'}": lambda: mapping(
        aggregate={"z": "sum"}
    ),
    "does it repeat for ever?": lambda: mapping(data=Endless()),
    "but there is no init": lambda: mapping(weights={}),
    "weights['w'] must be an array, not a str": lambda: train(weights={"w": "w.npy"}),
    "cannot read the weights in nowhere.safetensors": lambda: train(weights="nowhere.safetensors"),
    "metrics must be a dict, not an array; name": lambda: train(loss=lambda p, b, k: (p[0], p[1])),
    "another metric are both named 'val/y'": lambda: train(
        loss=lambda p, b, k: (p.sum(), {"val": {"y": 1}}), evaluate={"val": mapping()}
    ),
    "evaluate must name each Map": lambda: train(evaluate=mapping()),
    "there is nothing in evaluate": lambda: train(eval_every=5),
    "evaluate['val']: its output 'y' cannot join the metrics": lambda: train(
        evaluate={"val": mapping(aggregate="gather")}
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_told_in_the_users_terms(message):
    with pytest.raises(podyard.InvalidInput) as raised:
        plan_of(MISTAKES[message]()).check(JobSpec(program="a:b", steps=1))
    assert message in str(raised.value)


def test_a_checkpoint_of_another_model_is_found_before_the_job_is_submitted(tmp_path):
    path = str(Solo(train(), tmp_path, steps=1).save())

    def check(program, **origin):
        check_origin(JobSpec(program="a:b", checkpoint=Checkpointing(**origin)), plan_of(program))

    check(train(), resume_from=path)
    check(mapping(init=lambda key: jnp.zeros(3)), init_from=path)
    with pytest.raises(ValueError, match=r"another model: its params is float32\[3\], not"):
        check(mapping(init=lambda key: jnp.zeros(4)), init_from=path)
    with pytest.raises(ValueError, match="was trained with partitions = 2, not 4"):
        check(train(partitions=4), resume_from=path)
