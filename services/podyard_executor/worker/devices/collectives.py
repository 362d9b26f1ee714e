"""Moving arrays between workers, over the devices' own network."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import ArrayLike, DTypeLike, NDArray

from podyard_executor.worker.devices.executables import Executables


class AllGather:
    """A compiled all-gather of one row of `length` numbers from each device of the gang."""

    def __init__(
        self, executables: Executables, length: int, dtype: DTypeLike, *, of_arrays: bool = False
    ) -> None:
        """`of_arrays` says that `of_shards` will be called, which even one worker compiles for."""
        gang = self._gang = executables.gang
        mesh = Mesh(np.array(gang.devices), ("devices",))
        by_row = NamedSharding(mesh, PartitionSpec("devices"))
        like = self._like = jax.ShapeDtypeStruct((mesh.size, length), dtype, sharding=by_row)
        if gang.size > 1 or of_arrays:
            gather = jax.jit(lambda rows: rows, out_shardings=NamedSharding(mesh, PartitionSpec()))
            self._run = executables.for_mesh(
                f"gather-{length}-{like.dtype}", mesh, lambda: gather.lower(like).compile()
            )

    def __call__(self, rows: Sequence[ArrayLike]) -> NDArray[Any]:
        """Takes a row for each local device, and returns every device's. All workers call it."""
        return np.asarray(self.launch(rows))

    def launch(self, rows: Sequence[ArrayLike]) -> jax.Array | NDArray[Any]:
        """The same, with no wait for the result."""
        like, own = self._like, np.asarray(rows, self._like.dtype)
        if self._gang.size == 1:
            return own
        spread = jax.make_array_from_process_local_data(like.sharding, own, like.shape)
        gathered: jax.Array = self._run(spread).addressable_data(0)
        return gathered

    def of_shards(self, rows: Sequence[jax.Array]) -> jax.Array:
        """Launch it on rows that are on the local devices. Every device gets all of them."""
        like = self._like
        spread = jax.make_array_from_single_device_arrays(like.shape, like.sharding, list(rows))
        gathered: jax.Array = self._run(spread)
        return gathered


def is_ready(array: jax.Array | NDArray[Any]) -> bool:
    """Whether reading an array would not wait for a device."""
    return isinstance(array, np.ndarray) or array.is_ready()  # type: ignore[attr-defined]


class Handover:
    """A transfer of arrays, split by rows, from one group of devices to another of the same size.

    Between workers it is a `ppermute` on a mesh of both groups, so it works on arrays of twice the
    rows: the sender's half holds the data, and the receiver's half holds zeros. Only the workers
    that have a device in either group make one, and all of them call it.
    """

    def __init__(
        self,
        executables: Executables,
        name: str,
        like: Sequence[jax.ShapeDtypeStruct],
        source: NamedSharding,
        target: NamedSharding,
    ) -> None:
        self._like, self._target = like, target
        self._is_local = source.is_fully_addressable and target.is_fully_addressable
        if self._is_local:
            return
        mesh = Mesh(np.stack([source.mesh.devices, target.mesh.devices]), ("side", "rows"))
        both = NamedSharding(mesh, PartitionSpec(("side", "rows")))
        self._doubled = [
            jax.ShapeDtypeStruct((2 * x.shape[0], *x.shape[1:]), x.dtype, sharding=both)
            for x in like
        ]
        send = jax.shard_map(
            lambda arrays: jax.lax.ppermute(arrays, "side", [(0, 1)]),
            mesh=mesh,
            in_specs=both.spec,
            out_specs=both.spec,
        )
        self._run = executables.for_mesh(
            name, mesh, lambda: jax.jit(send).lower(self._doubled).compile(), shared=False
        )
        #: For each array, the zeros on this worker's receiving devices.
        self._zeros = [
            [
                jax.device_put(np.zeros(target.shard_shape(x.shape), x.dtype), device)
                for device in target.addressable_devices
            ]
            for x in like
        ]

    def __call__(self, arrays: Sequence[jax.Array] | None) -> list[jax.Array] | None:
        """Takes `None` on a worker that only receives, and gives it on one that only sends."""
        target = self._target
        if self._is_local:
            moved: list[jax.Array] = jax.device_put(arrays, target)
            return moved
        sent = [[s.data for s in x.addressable_shards] for x in arrays or ()]
        doubled = [
            jax.make_array_from_single_device_arrays(x.shape, x.sharding, own + zeros)
            for x, own, zeros in zip(
                self._doubled, sent or [[]] * len(self._like), self._zeros, strict=True
            )
        ]
        passed = self._run(doubled)
        if not target.addressable_devices:
            return None
        return [
            jax.make_array_from_single_device_arrays(
                x.shape,
                target,
                [s.data for s in both.addressable_shards if s.device in target.device_set],
            )
            for x, both in zip(self._like, passed, strict=True)
        ]
