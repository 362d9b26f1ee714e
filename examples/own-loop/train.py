"""An ordinary JAX loop with Orbax and Grain. Two lines of it know of Podyard.

It also runs by itself: python train.py
"""

import os

import grain
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import podyard

STEPS, BATCH_SIZE = 600, 48

if "JAX_COORDINATOR_ADDRESS" in os.environ:
    jax.distributed.initialize()
mesh = Mesh(jax.devices(), ("data",))
by_rows = NamedSharding(mesh, PartitionSpec("data"))

# The position of an ElasticIterator holds for any number of workers.
points = np.random.default_rng(0).uniform(-2, 2, size=(4096, 2)).astype(np.float32)
dataset = grain.MapDataset.source(points).shuffle(seed=0).repeat()
batches = grain.experimental.ElasticIterator(
    dataset, BATCH_SIZE, grain.sharding.ShardByJaxProcess()
)
optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, STEPS))


@jax.jit(out_shardings=NamedSharding(mesh, PartitionSpec()))
def init():
    first, second = jax.random.split(jax.random.key(0))
    params = {"in": jax.random.normal(first, (3, 64)), "out": jax.random.normal(second, (64,)) / 64}
    return {"params": params, "optimizer": optimizer.init(params)}


def loss_of(params, x):
    predicted = jax.nn.tanh(x @ params["in"][:2] + params["in"][2]) @ params["out"]
    return ((predicted - jax.numpy.sin(x[:, 0]) * x[:, 1]) ** 2).mean()


@jax.jit(donate_argnums=0)
def train_step(state, x):
    loss, gradients = jax.value_and_grad(loss_of)(state["params"], x)
    updates, optimizer_state = optimizer.update(gradients, state["optimizer"])
    params = optax.apply_updates(state["params"], updates)
    return {"params": params, "optimizer": optimizer_state}, loss


directory = os.environ.get("PODYARD_CHECKPOINT_DIR") or os.path.abspath("checkpoints")
options = ocp.CheckpointManagerOptions(save_interval_steps=200, max_to_keep=2)
with podyard.CheckpointManager(directory, options=options) as manager:  # was: ocp.CheckpointManager
    state, done = init(), manager.latest_step()
    if done is not None:
        args = ocp.args.Composite(
            state=ocp.args.StandardRestore(state), data=grain.checkpoint.CheckpointRestore(batches)
        )
        state = manager.restore(done, args=args).state
    for step in range((done or 0) + 1, STEPS + 1):
        x = jax.make_array_from_process_local_data(by_rows, next(batches))
        state, loss = train_step(state, x)
        podyard.report(step, loss=loss)
        args = ocp.args.Composite(
            state=ocp.args.StandardSave(state), data=grain.checkpoint.CheckpointSave(batches)
        )
        manager.save(step, args=args)
