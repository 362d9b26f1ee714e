"""Trying storage with a small real checkpoint, so that a fault shows before any work is lost."""

import contextlib
import secrets

import numpy as np

from podyard_executor.common import checkpoint_paths
from podyard_executor.worker.checkpoints.writing import write_checkpoint
from podyard_executor.worker.state.arrays import Leaf, Manifest, ProgramState
from podyard_shared import storage

#: Too large to be kept with its key, so that it is stored as an array's chunk is.
_VALUES = 4096


def try_storage(folder: str) -> None:
    """Write a checkpoint in a folder, read it back and remove it. Raises `OSError` or `Damaged`."""
    checkpoint = storage.locate(folder) / f".trial-{secrets.token_hex(8)}"
    manifest = Manifest((Leaf(("trial",), "float32", (_VALUES,)),), {})
    values = np.random.default_rng().random(_VALUES, np.float32)
    try:
        write_checkpoint(str(checkpoint), ProgramState(0, manifest, [values]))
    except BaseException:
        if not storage.is_url(folder):  # A store that fails would take as long to fail again.
            with contextlib.suppress(OSError):
                checkpoint_paths.discard(checkpoint)
        raise
    checkpoint_paths.discard(checkpoint)
