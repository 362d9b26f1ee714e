"""For `podyard doctor`: forms a gang as a job would, and runs the runtime's own reduction."""

import os
import time
from typing import Any

import jax
import msgspec
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from podyard_executor.tools import serving
from podyard_executor.worker.devices import reduction
from podyard_executor.worker.devices.gang import Gang
from podyard_proto.hosts import Generation

_ELEMENTS = 2**20
_TIMED_RUNS = 3


def collective(question: dict[str, Any]) -> dict[str, object]:
    gang = Gang(msgspec.convert(question, Generation), int(os.environ["PODYARD_RANK"]))
    count = len(gang.devices)
    # Whole numbers add exactly, and differ for each device and each place.
    pattern = np.arange(_ELEMENTS, dtype=np.float32) % 1021
    sharding = NamedSharding(Mesh(np.array(gang.devices), ("all",)), PartitionSpec("all"))

    def spread(base: Any) -> Any:
        parts = [jax.device_put(base + gang.devices.index(d), d) for d in gang.local]
        return jax.make_array_from_single_device_arrays((count * base.size,), sharding, parts)

    reduce = reduction.lower(gang.devices, count, [pattern], 1).compile()
    arguments = spread(np.zeros(1, np.float32)), [[spread(pattern)]]
    gang.barrier("compiled")
    seconds = []
    for _ in range(1 + _TIMED_RUNS):
        began = time.perf_counter()
        _, (total,) = jax.block_until_ready(reduce(*arguments))
        seconds.append(time.perf_counter() - began)
    expected = pattern * count + sum(range(count))
    for shard in total.addressable_shards:
        if not np.array_equal(shard.data, expected):
            raise ArithmeticError(f"{shard.device} has a wrong sum")
    gang.barrier("checked")
    return {"devices": count, "bytes": pattern.nbytes, "seconds": min(seconds)}


if __name__ == "__main__":
    serving.serve(collective)
