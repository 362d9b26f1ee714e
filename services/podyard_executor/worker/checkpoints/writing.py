"""Writing a state as a checkpoint."""

import msgspec
import numpy as np
import orbax.checkpoint as ocp

from podyard_executor.common import checkpoint_paths
from podyard_executor.worker.checkpoints import metadata, orbax_io
from podyard_executor.worker.checkpoints.metadata import Metadata
from podyard_executor.worker.state.arrays import Leaf, ProgramState, nest
from podyard_executor.worker.state.lazy_arrays import LazyArray


def write_checkpoint(path: str, state: ProgramState) -> None:
    """Orbax gives the folder its name only once it is complete.

    A NumPy array is written as one chunk, and a lazy array is copied a chunk at a time.
    """
    leaves = state.manifest.leaves
    checksums: dict[Leaf, list[str]] = {leaf: [] for leaf in leaves}
    chunk_shapes, arrays = [], []
    for leaf, array in zip(leaves, state.arrays, strict=True):
        is_lazy = isinstance(array, LazyArray)
        chunk_shapes.append(orbax_io.chunk_shape(array) if is_lazy else leaf.shape)
        if leaf.nbytes and not is_lazy:
            checksums[leaf].append(metadata.checksum(array))
        # Orbax refuses an empty array; the manifest is enough to make one again.
        arrays.append(array if leaf.nbytes else None)

    described = Metadata(metadata.FORMAT, state.step, state.manifest, chunk_shapes, [])
    as_json = msgspec.json.decode(msgspec.json.encode(described))
    # The lists of lazy arrays fill as their chunks are written. Orbax writes the metadata last.
    as_json["checksums"] = list(checksums.values())
    handlers = {
        # Nothing changes the arrays while they are written, so Orbax need not copy them.
        np.ndarray: ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False),
        LazyArray: orbax_io.ChunkedArrayHandler(
            lambda leaf, chunk: checksums[leaf].append(metadata.checksum(chunk))
        ),
    }
    orbax_io.checkpointer(handlers).save(
        checkpoint_paths.locate(path),
        nest(zip(leaves, arrays, strict=True)),
        custom_metadata={metadata.KEY: as_json},
    )
