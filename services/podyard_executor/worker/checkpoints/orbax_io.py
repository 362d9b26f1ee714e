"""Orbax, set up to work in one process, and to write and read an array a chunk at a time."""

from collections.abc import Callable, Mapping, Sequence

import jax
import orbax.checkpoint as ocp
import tensorstore

from podyard_executor.worker.checkpoints import orbax_internals
from podyard_executor.worker.checkpoints.orbax_internals import ParamInfo
from podyard_executor.worker.state import boxes, lazy_arrays
from podyard_executor.worker.state.arrays import HostArray, Leaf
from podyard_executor.worker.state.lazy_arrays import LazyArray


def checkpointer(handlers: Mapping[type, ocp.type_handlers.TypeHandler]) -> ocp.Checkpointer:
    """A checkpointer that waits for no other process, even where this one is in a gang."""
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    registry = ocp.type_handlers.create_type_handler_registry(
        *handlers.items(), (jax.Array, ocp.type_handlers.ArrayHandler())
    )
    handler = ocp.PyTreeCheckpointHandler(
        type_handler_registry=registry, multiprocessing_options=alone
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def chunk_shape(array: LazyArray) -> tuple[int, ...]:
    """A small array is written as one chunk. A large one keeps the shape of those that it has."""
    if array.leaf.nbytes <= lazy_arrays.CHUNK_BYTES:
        return array.shape
    return boxes.shape_of(next(iter(array.chunks())).box)


class ChunkedArrayHandler(ocp.type_handlers.NumpyHandler):  # type: ignore[misc]
    """An Orbax type handler that never holds more of an array in memory than one chunk."""

    def __init__(self, on_written: Callable[[Leaf, HostArray], None] = lambda *_: None) -> None:
        """`on_written` is called with each chunk of a leaf, in row-major order."""
        super().__init__()
        self._on_written = on_written

    async def serialize(
        self, values: Sequence[LazyArray], infos: Sequence[ParamInfo], args: object = None
    ) -> list[object]:
        """Writes everything before it returns, so Orbax is given no futures to wait for."""
        for array, info in zip(values, infos, strict=True):
            shape = chunk_shape(array)
            store = await orbax_internals.create_store(info, array.shape, shape, array.dtype)
            for box in boxes.split(boxes.covering(array.shape), shape):
                chunk = array.read(box)
                await store[boxes.to_slices(box)].write(chunk)
                self._on_written(array.leaf, chunk)
        return []

    async def deserialize(
        self, infos: Sequence[ParamInfo], args: object = None
    ) -> list[tensorstore.TensorStore]:
        """Gives each array's store in place of its values."""
        return [await orbax_internals.open_store(info) for info in infos]
