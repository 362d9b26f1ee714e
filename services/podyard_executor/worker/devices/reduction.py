"""Adding all devices' partitions in the fixed order, and collecting the workers' votes.

Each device is sent one stripe of every subtree's sum, finishes the tree for that stripe, and
shares the result: the traffic of a ring all-reduce for each subtree that a device holds.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

from podyard_executor.worker.devices import sum_order
from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.devices.gang import Gang, collective

#: A partition's result, or a sum of them: a few flat arrays.
Buckets = list[Any]

_AXIS = "devices"


def lower(
    devices: Sequence[Any],
    partitions: int,
    buckets: Sequence[Any],
    votes: int,
    runs: Sequence[range] = (),
) -> jax.stages.Lowered:
    """The program `(votes, [buckets of each subtree]) -> (everybody's votes, the sum)`."""
    count, root = len(devices), range(partitions)
    held = [sum_order.subtrees(root, run) for run in runs or sum_order.deal(partitions, count)]
    places = {node: (d, k) for d, nodes in enumerate(held) for k, node in enumerate(nodes)}

    def add_stripe(parts: Sequence[Any]) -> Any:
        padded = [jnp.pad(part, (0, -part.size % count)).reshape(count, -1) for part in parts]
        received = jax.lax.all_to_all(jnp.stack(padded, axis=1), _AXIS, 0, 0, tiled=True)
        return sum_order.total(root, lambda node: received[places[node]], jnp.add, places)

    def reduce(ballot: Any, sums: list[Buckets]) -> tuple[Any, Buckets]:
        stripes = [add_stripe(parts) for parts in zip(*sums, strict=True)]
        # The votes ride on the first bucket, which saves a collective.
        stripes[0] = jnp.concatenate([ballot.astype(stripes[0].dtype), stripes[0]])
        whole = [_gather_bits(stripe) for stripe in stripes]
        ballots, whole[0] = whole[0][:, :votes], whole[0][:, votes:]
        return ballots, [w.reshape(-1)[: b.size] for w, b in zip(whole, buckets, strict=True)]

    sharding = _sharding(devices)

    def spread(size: int, dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((count * size,), dtype, sharding=sharding)

    mapped = jax.shard_map(
        reduce,
        mesh=sharding.mesh,
        in_specs=sharding.spec,
        out_specs=PartitionSpec(),
        check_vma=False,
    )
    one = [spread(bucket.size, bucket.dtype) for bucket in buckets]
    return jax.jit(mapped).lower(spread(votes, np.float32), [one] * max(map(len, held)))


class Reduction:
    def __init__(
        self,
        gang: Gang,
        executables: Executables,
        runs: Sequence[range],
        buckets: Sequence[Any],
        votes: int,
    ) -> None:
        self._gang = gang
        partitions = runs[-1].stop
        self._width = max(len(sum_order.subtrees(range(partitions), run)) for run in runs)
        self._sharding = _sharding(gang.devices)
        if len(gang.devices) > 1:
            self._reduce = executables.for_mesh(
                f"reduction-{xxhash.xxh3_64_hexdigest(repr(list(runs)).encode())}",
                self._sharding.mesh,
                lambda: lower(gang.devices, partitions, buckets, votes, runs).compile(),
            )

    def __call__(
        self, sums: list[list[Buckets]], own_votes: Sequence[Sequence[float]]
    ) -> tuple[NDArray[Any], list[Buckets]]:
        """From each local device's subtrees, to every device's votes and each local one's total."""
        local, mine = self._gang.local, np.array(own_votes, np.float32)
        if len(self._gang.devices) == 1:
            return mine, [sums[0][0]]
        # A device with fewer subtrees than the rest sends one again, and nobody reads it.
        padded = [(own * self._width)[: self._width] for own in sums]
        ballots = self._join(*map(jax.device_put, mine, local))
        with collective():
            votes, totals = self._reduce(ballots, jax.tree.map(self._join, *padded))
            jax.block_until_ready(totals)
            counted = np.asarray(votes.addressable_data(0))
        shards = [{s.device: s.data for s in total.addressable_shards} for total in totals]
        return counted, [[shard[device] for shard in shards] for device in local]

    def _join(self, *parts: Any) -> Any:
        shape = (len(self._gang.devices) * parts[0].size,)
        return jax.make_array_from_single_device_arrays(shape, self._sharding, list(parts))


def _gather_bits(stripe: Any) -> Any:
    """A TPU gathers by adding zeros, which as floats would turn -0.0 into 0.0."""
    bits = jax.lax.bitcast_convert_type(stripe, jnp.dtype(f"uint{8 * stripe.dtype.itemsize}"))
    return jax.lax.bitcast_convert_type(jax.lax.all_gather(bits, _AXIS), stripe.dtype)


def _sharding(devices: Sequence[Any]) -> NamedSharding:
    return NamedSharding(Mesh(np.array(devices), (_AXIS,)), PartitionSpec(_AXIS))
