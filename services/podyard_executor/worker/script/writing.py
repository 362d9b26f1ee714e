"""Writes a script's snapshot as a step in its manager's folder, in Orbax's own layout.

    python -m podyard_executor.worker.script.writing FILE

FILE holds a `WriteStep`. A script that is stopped writes its last step itself,
with all its hosts. This is for a job that has no script running, such as one that has lost too many
hosts. It holds one array in memory at a time, and removes no older step.
"""

import dataclasses
import inspect
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import msgspec
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from podyard_executor.common.protocol import WriteStep
from podyard_executor.worker.script import commit_fence, restoring
from podyard_executor.worker.script.snapshot_format import Item, LeafEntry, read_contents
from podyard_executor.worker.snapshots.sharded_format import PartReader
from podyard_executor.worker.state.arrays import ProgramState
from podyard_executor.worker.state.lazy_arrays import LazyArray


class _OneAtATime(ocp.type_handlers.NumpyHandler):  # type: ignore[misc]
    """Writes each lazy array in full before it reads the next."""

    def __init__(self) -> None:
        # The script's Orbax may be one that has no such choice, and always copies an array first.
        can_skip_copy = "deepcopy_host_arrays" in inspect.signature(super().__init__).parameters
        super().__init__(**({"deepcopy_host_arrays": False} if can_skip_copy else {}))

    async def serialize(
        self, values: Sequence[LazyArray], infos: Sequence[Any], args: Sequence[Any] | None = None
    ) -> list[object]:
        for value, info in zip(values, infos, strict=True):
            for future in await super().serialize([np.asarray(value)], [info]):
                future.result()
        return []


@dataclasses.dataclass
class _FilesArgs(ocp.args.CheckpointArgs):  # type: ignore[misc]
    item: Item


class _FilesHandler(ocp.CheckpointHandler):  # type: ignore[misc]
    """Writes the files that an item's own handler once wrote, and goes by that handler's name."""

    def __init__(self, item: Item) -> None:
        self.typestr = lambda: item.handler

    def save(self, directory: Any, args: _FilesArgs) -> None:
        for path, data in args.item.files.items():
            (directory / path).parent.mkdir(parents=True, exist_ok=True)
            (directory / path).write_bytes(data)

    def restore(self, directory: Any, args: object = None) -> None:
        raise NotImplementedError("the item's own handler restores it")


def write_step(request: WriteStep) -> str:
    """Returns the step's folder. One that is there already stays as it is."""
    state = PartReader(request.context, request.step, request.cut).state
    contents = read_contents(state)
    folder = epath.Path(contents.step_folder)
    if folder.exists() and ocp.utils.is_checkpoint_finalized(folder):
        return str(folder)
    types = ocp.type_handlers.create_type_handler_registry(
        *((kind, ocp.type_handlers.get_type_handler(kind)) for kind in (int, float, str)),
        *((kind, ocp.type_handlers.get_type_handler(kind)) for kind in (np.ndarray, jax.Array)),
        (LazyArray, _OneAtATime()),
    )
    handlers, args = ocp.handlers.DefaultCheckpointHandlerRegistry(), {}
    for name, item in contents.items.items():
        if item.entries is None:
            args[name], handler = _FilesArgs(item), _FilesHandler(item)
        else:
            tree = restoring.nested({entry: _leaf(state, entry) for entry in item.entries})
            args[name] = ocp.args.PyTreeSave(tree, custom_metadata=json.loads(item.custom_metadata))
            handler = ocp.PyTreeCheckpointHandler(type_handler_registry=types)
            handler.typestr = lambda item=item: item.handler
        handlers.add(name, type(args[name]), handler)
    checkpointer = ocp.Checkpointer(ocp.CompositeCheckpointHandler(handler_registry=handlers))
    custom_metadata = json.loads(contents.custom_metadata)
    checkpointer.save(folder, args=ocp.args.Composite(**args), custom_metadata=custom_metadata)
    if outlines := {name: item.outline for name, item in contents.items.items() if item.outline}:
        (folder / commit_fence.OUTLINES_FILE).write_text(json.dumps(outlines))
    return str(folder)


def _leaf(state: ProgramState, entry: LeafEntry) -> object:
    if entry.kind == "plain":
        return json.loads(entry.value)
    array = restoring.stored_array(state, entry)
    if entry.key_impl:
        return jax.random.wrap_key_data(jax.numpy.asarray(np.asarray(array)), impl=entry.key_impl)
    return array


if __name__ == "__main__":
    print(write_step(msgspec.json.decode(Path(sys.argv[1]).read_bytes(), type=WriteStep)))
