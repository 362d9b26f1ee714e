"""Moving arrays between workers, over the devices' own network."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.devices.gang import collective


class AllGather:
    """From a row on each local device, to the rows of all the gang's devices."""

    def __init__(self, executables: Executables, length: int, dtype: Any) -> None:
        gang = self._gang = executables.gang
        mesh = Mesh(np.array(gang.devices), ("devices",))
        spread = NamedSharding(mesh, PartitionSpec("devices"))
        like = self._like = jax.ShapeDtypeStruct((mesh.size, length), dtype, sharding=spread)
        if gang.size > 1:
            whole = jax.jit(lambda rows: rows, out_shardings=NamedSharding(mesh, PartitionSpec()))
            self._run = executables.for_mesh(
                f"gather-{length}-{like.dtype}", mesh, lambda: whole.lower(like).compile()
            )

    def __call__(self, rows: Sequence[Any]) -> NDArray[Any]:
        like, mine = self._like, np.asarray(rows, self._like.dtype)
        if self._gang.size == 1:
            return mine
        shards = [jax.device_put(r[None], d) for r, d in zip(mine, self._gang.local, strict=True)]
        with collective():
            spread = jax.make_array_from_single_device_arrays(like.shape, like.sharding, shards)
            return np.asarray(self._run(spread).addressable_data(0))


class Handover:
    """Passes arrays that are split by rows from one group of devices to another, as large.

    Only the workers that have a device in either group make one, and all of them call it.
    """

    def __init__(
        self,
        executables: Executables,
        name: str,
        like: Sequence[Any],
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
        #: What the receiving side puts in.
        self._blanks = [
            [
                jax.device_put(np.zeros(target.shard_shape(x.shape), x.dtype), device)
                for device in target.addressable_devices
            ]
            for x in like
        ]

    def __call__(self, arrays: Sequence[Any] | None) -> list[Any] | None:
        """Takes `None` on a worker that only receives, and gives it on one that only sends."""
        target = self._target
        if self._is_local:
            moved: list[Any] = jax.device_put(arrays, target)
            return moved
        sent = [[s.data for s in x.addressable_shards] for x in arrays or ()]
        doubled = [
            jax.make_array_from_single_device_arrays(x.shape, x.sharding, own + blanks)
            for x, own, blanks in zip(
                self._doubled, sent or [[]] * len(self._like), self._blanks, strict=True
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
