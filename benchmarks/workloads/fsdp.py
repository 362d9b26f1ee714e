"""The demo's transformer with FSDP: one step function, as a `Step` and in a plain JAX loop."""

import itertools

import jax
import numpy as np
import optax
import transformer
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import podyard


def program(batch_size=48, width=128, layers=2):
    model = transformer.train.program(width=width, layers=layers, learning_rate=1e-3)

    def init(key):
        params = model.init(key)
        return params, model.optimizer.init(params)

    def step(state, batch, key):
        params, opt_state = state
        (loss, metrics), grads = jax.value_and_grad(model.loss, has_aux=True)(params, batch, key)
        updates, opt_state = model.optimizer.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), {"loss": loss, **metrics}

    def by_rows(shapes, mesh):
        return jax.tree.map(lambda x: PartitionSpec("data") if x.ndim else PartitionSpec(), shapes)

    return podyard.Step(
        init=init, step=step, data=model.data, batch_size=batch_size, sharding=by_rows
    )


def plain(saved=None, **params):
    """Yields each step's number and a way to get this process's shards."""
    model, key = program(**params), jax.random.key(0)
    mesh = Mesh(np.array(jax.devices()), ("data",))
    specs = model.sharding(jax.eval_shape(model.init, key), mesh)
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    whole, split = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("data"))

    def keyed(state, batch, number):
        return model.step(state, batch, jax.random.fold_in(jax.random.key(0), number))

    step = jax.jit(keyed, donate_argnums=0, out_shardings=(shardings, whole))
    if saved:
        first, state = (
            saved[0],
            jax.tree.map(jax.make_array_from_process_local_data, shardings, saved[1]),
        )
    else:
        first, state = 0, jax.jit(lambda: model.init(jax.random.key(0)), out_shardings=shardings)()
    rng = np.random.default_rng([first, jax.process_index()])
    for number in itertools.count(first):
        indices = rng.integers(len(model.data), size=model.batch_size // jax.process_count())
        local = np.stack([model.data[index] for index in indices])
        batch = jax.make_array_from_process_local_data(split, local)
        state, metrics = step(state, batch, np.uint32(number))
        float(metrics["loss"])
        yield number + 1, lambda s=state: jax.tree.map(lambda x: np.array(x.addressable_data(0)), s)
