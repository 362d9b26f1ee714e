"""For `podyard doctor`: forms a gang as a job would, and runs the runtime's own reduction."""

import os
import time

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from numpy.typing import NDArray

from podyard_executor.common.tool_messages import SelftestReport
from podyard_executor.tools import request_loop
from podyard_executor.worker.devices import reduction, sum_order
from podyard_executor.worker.devices.gang import Gang
from podyard_proto.hosts import Generation

_ELEMENTS = 2**20
_TIMED_RUNS = 3


def run_reduction(generation: Generation) -> SelftestReport:
    """Raises `ArithmeticError` if any local device ends up with a wrong sum."""
    gang = Gang(generation, int(os.environ["PODYARD_RANK"]))
    count = len(gang.devices)
    # Whole numbers add exactly. They vary along the array, so that a misplaced part shows.
    pattern = np.arange(_ELEMENTS, dtype=np.float32) % 1021
    mesh = reduction.mesh_of(gang.devices)
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))

    def spread(base: NDArray[np.float32]) -> jax.Array:
        """A global array in which device number n holds `base + n`."""
        own = np.concatenate([base + gang.devices.index(device) for device in gang.local])
        array: jax.Array = jax.make_array_from_process_local_data(sharding, own)
        return array

    like = [jax.ShapeDtypeStruct(pattern.shape, pattern.dtype)]
    reduce = reduction.lower(mesh, sum_order.even_runs(count, count), like, 1).compile()
    gang.barrier("compiled")
    seconds = []
    for _ in range(1 + _TIMED_RUNS):
        arguments = jax.block_until_ready((spread(np.zeros(1, np.float32)), [spread(pattern)], []))
        began = time.perf_counter()
        _, (total,) = jax.block_until_ready(reduce(*arguments))
        seconds.append(time.perf_counter() - began)
    expected = pattern * count + sum(range(count))
    for shard in total.addressable_shards:
        if not np.array_equal(shard.data, expected):
            raise ArithmeticError(f"{shard.device} has a wrong sum")
    gang.barrier("checked")
    return SelftestReport(count, pattern.nbytes, min(seconds))


if __name__ == "__main__":
    request_loop.serve(Generation, run_reduction)
