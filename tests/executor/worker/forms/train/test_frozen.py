import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import podyard
from podyard_executor.worker.snapshots import base
from podyard_proto.job import Checkpointing
from support.solo import Solo, plan_of

X = np.random.default_rng(0).normal(size=(32, 64)).astype(np.float32)


def init(key):
    table = jax.random.normal(key, (64, 1024))
    return {"base": {"table": table, "ids": jnp.arange(3)}, "heads": [jnp.ones(2), jnp.zeros(64)]}


def loss(params, batch, key):
    out = (batch @ params["base"]["table"]).mean(1) + batch @ params["heads"][1]
    return jnp.mean((out * params["heads"][0][0] - 1) ** 2)


def program(frozen=lambda path: path != "heads/1"):
    options = {"data": X, "batch_size": 8, "partitions": 2, "shuffle": False}
    return podyard.Train(init=init, loss=loss, optimizer=optax.adamw(0.1), frozen=frozen, **options)


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_only_the_rest_is_trained_sent_and_copied_again(tmp_path, monkeypatch):
    copied, copy_pieces = [], base.copy_pieces

    def counting(pieces, *rest):
        copied.append(sum(piece.array.nbytes for piece in pieces))
        return copy_pieces(pieces, *rest)

    monkeypatch.setattr(base, "copy_pieces", counting)
    job = Solo(program(), tmp_path, 4, devices=2, checkpoint=Checkpointing(every_steps=1)).run(3)
    assert [size > 2**16 for size in copied] == [True, True, False, False]
    assert sum(bucket.size for bucket in job.plan.buckets) == 64 + 2
    assert [x.shape for x in job.plan.manifest.leaves[4:]] == [(), (64,), (64,)]
    loaded = podyard.load(job.recover(1).run().save())["params"]

    params, optimizer = jax.jit(init)(jax.random.key(0)), optax.adamw(0.1)
    kept, head = params["heads"]
    opt_state = optimizer.init(head)
    gradient = jax.jit(jax.grad(lambda head, x: loss(params | {"heads": [kept, head]}, x, None)))
    for batch in X.reshape(4, 8, 64):
        updates, opt_state = optimizer.update(gradient(head, batch), opt_state, head)
        head += updates
    np.testing.assert_allclose(loaded["heads"][1], head, atol=1e-4)
    jax.tree.map(np.testing.assert_array_equal, loaded["base"], params["base"])
    np.testing.assert_array_equal(loaded["heads"][0], kept)


def test_frozen_arrays_are_stored_once_and_found_again(tmp_path):
    job = Solo(program(), tmp_path, 3)
    first, second = job.run(1).save(), job.run(2).save()
    (stored,) = (job.folder / "frozen").iterdir()
    assert bytes_in(first) < 2**15 > bytes_in(second) and bytes_in(stored) > 2**17

    resumed = Solo(program(), tmp_path, 3, checkpoint=Checkpointing(resume_from=str(job.folder)))
    assert resumed.state.step == 2 and resumed.run().bits == job.run().bits

    copy = shutil.copytree(second, tmp_path / "copy")
    with pytest.raises(ValueError, match="needs the folder 'frozen'"):
        podyard.load(copy)
    shutil.copytree(stored.parent, copy / "frozen")
    assert podyard.load(copy, only="params")["params"]["base"]["table"].shape == (64, 1024)


@pytest.mark.parametrize(
    ("frozen", "message"),
    [(lambda path: True, "nothing would be trained.*'base/ids'"), (["base"], "must be a function")],
)
def test_a_rule_that_cannot_work_is_refused(frozen, message):
    with pytest.raises(ValueError, match=message):
        plan_of(program(frozen))
