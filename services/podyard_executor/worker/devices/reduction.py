"""Adding all devices' partitions in the fixed order, and collecting the workers' votes.

This is an all-reduce, made of a reduce-scatter and an all-gather. XLA's own would add in an order
that depends on the number of devices, so here the collectives only move data:

1. Each subtree's sum is cut into as many stripes as there are devices.
2. An all-to-all brings stripe n of every sum to device n.
3. Device n adds its stripes in the order of `sum_order`.
4. An all-gather gives every device the whole result.

That takes the traffic of one ring all-reduce for each subtree that a device holds.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import DTypeLike, NDArray

from podyard_executor.worker.devices import sum_order
from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.devices.gang import Gang

#: A partition's result, or a sum of them: a few flat arrays.
Buckets = list[jax.Array]

_AXIS = "devices"


class Reduced(NamedTuple):
    """The result of one step's reduction."""

    #: A row for each device of the gang.
    ballots: NDArray[np.float32]
    #: The sum of all partitions: a copy on each local device.
    totals: list[Buckets]


def lower(
    devices: Sequence[jax.Device],
    partitions: int,
    buckets: Sequence[jax.ShapeDtypeStruct],
    votes: int,
    runs: Sequence[range] = (),
) -> jax.stages.Lowered:
    """The program `(ballots, [buckets of each subtree]) -> (everybody's ballots, the sum)`.

    A ballot has `votes` numbers. `runs` has each device's partitions, by default in even shares.
    """
    count, root = len(devices), range(partitions)
    held = [sum_order.subtrees(root, run) for run in runs or sum_order.even_runs(partitions, count)]
    # Where each subtree's sum arrives: from which device, and as which of that device's sums.
    places = {
        node: (device, nth) for device, nodes in enumerate(held) for nth, node in enumerate(nodes)
    }

    def add_stripe(parts: Sequence[jax.Array]) -> jax.Array:
        padded = [jnp.pad(part, (0, -part.size % count)).reshape(count, -1) for part in parts]
        received = jax.lax.all_to_all(jnp.stack(padded, axis=1), _AXIS, 0, 0, tiled=True)
        return sum_order.total(root, lambda node: received[places[node]], jnp.add, places)

    def reduce(ballot: jax.Array, sums: list[Buckets]) -> tuple[jax.Array, Buckets]:
        stripes = [add_stripe(parts) for parts in zip(*sums, strict=True)]
        # The ballot is gathered as part of the first bucket, which saves a collective.
        stripes[0] = jnp.concatenate([ballot.astype(stripes[0].dtype), stripes[0]])
        whole = [_gather_bits(stripe) for stripe in stripes]
        ballots, whole[0] = whole[0][:, :votes], whole[0][:, votes:]
        return ballots, [w.reshape(-1)[: b.size] for w, b in zip(whole, buckets, strict=True)]

    sharding = _sharding(devices)

    def spread(size: int, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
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
    """The compiled reduction for one gang and one assignment of partitions to its devices."""

    def __init__(
        self,
        gang: Gang,
        executables: Executables,
        runs: Sequence[range],
        buckets: Sequence[jax.ShapeDtypeStruct],
        votes: int,
    ) -> None:
        self._gang = gang
        partitions = runs[-1].stop
        #: The program takes this many sums from every device.
        self._most_subtrees = max(len(sum_order.subtrees(range(partitions), run)) for run in runs)
        self._sharding = _sharding(gang.devices)
        if len(gang.devices) > 1:
            self._reduce = executables.for_mesh(
                f"reduction-{xxhash.xxh3_64_hexdigest(repr(list(runs)).encode())}",
                _mesh(gang.devices),
                lambda: lower(gang.devices, partitions, buckets, votes, runs).compile(),
            )

    def __call__(self, sums: list[list[Buckets]], own_votes: Sequence[Sequence[float]]) -> Reduced:
        """Takes the subtrees' sums and the ballot of each local device. All workers call it."""
        local, mine = self._gang.local, np.array(own_votes, np.float32)
        if len(self._gang.devices) == 1:
            return Reduced(mine, [sums[0][0]])
        # A device with fewer subtrees than the rest sends one again, and nobody reads it.
        padded = [(own * self._most_subtrees)[: self._most_subtrees] for own in sums]
        shape = (len(self._gang.devices) * mine.shape[1],)
        ballots = jax.make_array_from_process_local_data(self._sharding, mine.reshape(-1), shape)
        votes, totals = self._reduce(ballots, jax.tree.map(self._join, *padded))
        jax.block_until_ready(totals)
        counted = np.asarray(votes.addressable_data(0))
        shards = [{s.device: s.data for s in total.addressable_shards} for total in totals]
        return Reduced(counted, [[shard[device] for shard in shards] for device in local])

    def _join(self, *parts: jax.Array) -> jax.Array:
        """One global array over the arrays that the local devices already hold, with no copy."""
        shape = (len(self._gang.devices) * parts[0].size,)
        return jax.make_array_from_single_device_arrays(shape, self._sharding, list(parts))


def _gather_bits(stripe: jax.Array) -> jax.Array:
    """An all-gather as integers. A TPU gathers by adding zeros, which would turn -0.0 into 0.0."""
    bits = jax.lax.bitcast_convert_type(stripe, jnp.dtype(f"uint{8 * stripe.dtype.itemsize}"))
    return jax.lax.bitcast_convert_type(jax.lax.all_gather(bits, _AXIS), stripe.dtype)


def _mesh(devices: Sequence[jax.Device]) -> Mesh:
    return Mesh(np.array(devices), (_AXIS,))


def _sharding(devices: Sequence[jax.Device]) -> NamedSharding:
    return NamedSharding(_mesh(devices), PartitionSpec(_AXIS))
