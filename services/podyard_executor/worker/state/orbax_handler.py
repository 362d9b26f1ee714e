"""Orbax handlers that write and read an array a tile at a time, in Orbax's own format."""

from collections.abc import Callable, Sequence
from typing import Any

import orbax.checkpoint as ocp
import tensorstore
from orbax.checkpoint._src.serialization import tensorstore_utils

from podyard_executor.worker.state import lazy_arrays
from podyard_executor.worker.state.arrays import Array, Leaf
from podyard_executor.worker.state.lazy_arrays import LazyArray


def tile_of(array: LazyArray) -> tuple[int, ...]:
    """A small array is one tile. A large one keeps the pieces that it has."""
    if array.leaf.nbytes <= lazy_arrays.PIECE_BYTES:
        return array.shape
    return lazy_arrays.shape_of(next(iter(array.stored()))[0])


class TiledArrayHandler(ocp.type_handlers.NumpyHandler):  # type: ignore[misc]
    def __init__(self, written: Callable[[Leaf, Array], None] = lambda *_: None) -> None:
        super().__init__()
        self._written = written

    async def serialize(
        self, values: Sequence[LazyArray], infos: Sequence[Any], args: Any = None
    ) -> list[Any]:
        for array, info in zip(values, infos, strict=True):
            await info.await_path_creation()
            tile = tile_of(array)
            spec = tensorstore_utils.build_array_write_spec(
                info,
                global_shape=array.shape,
                local_shape=tile,
                dtype=array.dtype,
                use_ocdbt=info.is_ocdbt_checkpoint,
                process_index=0,
            )
            store = await tensorstore.open(spec.json, create=True, context=info.ts_context)
            for box in lazy_arrays.tiles(lazy_arrays.whole(array.shape), tile):
                data = array.read(box)
                await store[lazy_arrays.index_of(box)].write(data)
                self._written(array.leaf, data)
        return []

    async def deserialize(self, infos: Sequence[Any], args: Any = None) -> list[Any]:
        """Gives each array's store, with nothing read yet."""
        specs = [
            tensorstore_utils.build_array_read_spec(info, use_ocdbt=info.is_ocdbt_checkpoint)
            for info in infos
        ]
        return [
            await tensorstore.open(spec.json, open=True, context=info.ts_context)
            for spec, info in zip(specs, infos, strict=True)
        ]
