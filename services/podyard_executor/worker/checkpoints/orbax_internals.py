"""Every private name of Orbax that Podyard uses. Look here first when a new release breaks.

Orbax has no public way to open the TensorStore that holds one array of a checkpoint.
"""

from typing import TypeAlias

import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from orbax.checkpoint._src.serialization import tensorstore_utils

#: Orbax's note of where one array is stored.
ParamInfo: TypeAlias = ocp.type_handlers.ParamInfo


async def create_store(
    info: ParamInfo,
    shape: tuple[int, ...],
    chunk_shape: tuple[int, ...],
    dtype: np.dtype[np.generic],
) -> tensorstore.TensorStore:
    """An empty store for one array, laid out as Orbax itself would."""
    await info.await_path_creation()
    spec = tensorstore_utils.build_array_write_spec(
        info,
        global_shape=shape,
        local_shape=chunk_shape,
        dtype=dtype,
        use_ocdbt=info.is_ocdbt_checkpoint,
        process_index=0,
    )
    return await tensorstore.open(spec.json, create=True, context=info.ts_context)


async def open_store(info: ParamInfo) -> tensorstore.TensorStore:
    """The store of one array, with none of its values read."""
    spec = tensorstore_utils.build_array_read_spec(info, use_ocdbt=info.is_ocdbt_checkpoint)
    return await tensorstore.open(spec.json, open=True, context=info.ts_context)
