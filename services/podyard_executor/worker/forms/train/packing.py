"""How a partition's results are laid out in buckets, the arrays that are added and sent."""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from podyard_executor.worker.devices.reduction import Buckets

#: An array of this many elements is worth a collective of its own. It then keeps its shape too,
#: since flattening it would be a copy on a TPU.
_LARGE = 2**18
_MOST_IN_A_SHARED_BUCKET = 2**22


class Packing:
    """Gives each large array a bucket in its own shape, and joins small ones in flat buckets.

    The first bucket is always flat, and ends with the metrics' sums.
    """

    def __init__(self, shapes: Sequence[tuple[int, ...]]) -> None:
        self._shapes, self._sizes = shapes, [math.prod(shape) for shape in shapes]
        self._large = [index for index, size in enumerate(self._sizes) if size >= _LARGE]
        #: The arrays in each flat bucket.
        self._shared: list[list[int]] = [[]]
        filled = 0
        for index, size in enumerate(self._sizes):
            if size < _LARGE:
                if filled + size > _MOST_IN_A_SHARED_BUCKET:
                    self._shared.append([])
                    filled = 0
                self._shared[-1].append(index)
                filled += size

    def pack(self, arrays: Sequence[jax.Array], metric_sums: jax.Array) -> Buckets:
        contents = [[arrays[index].reshape(-1) for index in group] for group in self._shared]
        contents[0].append(metric_sums.reshape(-1))
        return [*map(jnp.concatenate, contents), *(arrays[index] for index in self._large)]

    def unpack(self, buckets: Buckets) -> tuple[list[jax.Array], jax.Array]:
        """The arrays, and the metrics' sums as a flat array."""
        found = dict(zip(self._large, buckets[len(self._shared) :], strict=True))
        for bucket, group in zip(buckets, self._shared, strict=False):
            starts = itertools.accumulate((self._sizes[index] for index in group), initial=0)
            for index, at in zip(group, starts, strict=False):
                found[index] = bucket[at : at + self._sizes[index]].reshape(self._shapes[index])
        metric_sums = buckets[0][sum(self._sizes[index] for index in self._shared[0]) :]
        return [found[index] for index in range(len(found))], metric_sums
