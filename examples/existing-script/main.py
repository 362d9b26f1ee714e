"""An ordinary multi-process JAX script. It knows nothing of Podyard."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

jax.distributed.initialize()
print(f"process {jax.process_index()} of {jax.process_count()}")

# Each process makes its own rows of y = 3 x0 - 2 x1.
rows = NamedSharding(Mesh(jax.devices(), ("data",)), PartitionSpec("data"))
mine = np.random.default_rng(jax.process_index()).normal(size=(64, 2)).astype(np.float32)
x = jax.make_array_from_process_local_data(rows, mine)
y = jax.make_array_from_process_local_data(rows, mine @ np.float32([3, -2]))


@jax.jit
def step(weights, x, y):
    return weights - 0.2 * jax.grad(lambda w: jnp.mean((x @ w - y) ** 2))(weights)


weights = np.zeros(2, np.float32)
for _ in range(50):
    weights = step(weights, x, y).block_until_ready()
print("weights:", np.asarray(weights).round(3))
