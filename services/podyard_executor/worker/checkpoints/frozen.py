"""Frozen arrays are stored once, as a checkpoint of their own to which the job's others refer.

It is named for a digest of its arrays, in the folder `frozen` beside them. A copy that was fetched
has that folder inside it instead. The digest is in the recipe of each checkpoint that needs it, and
its own recipe gives each array's place in the whole state.
"""

from collections.abc import Sequence

import msgspec
import xxhash
from msgspec.structs import replace

from podyard_executor.common import checkpoint_paths
from podyard_executor.common.threads import map_in_threads
from podyard_executor.worker.checkpoints import metadata
from podyard_executor.worker.state.arrays import Manifest, ProgramState
from podyard_shared.storage import Location

FOLDER = "frozen"
#: The key of the digest in a recipe.
KEY = "frozen"


def changing_part(state: ProgramState) -> ProgramState:
    """A state without its frozen arrays."""
    return _select(state, [i for i, leaf in enumerate(state.manifest.leaves) if not leaf.is_frozen])


def split(state: ProgramState) -> tuple[ProgramState, ProgramState | None]:
    """What a step's checkpoint holds, and what is stored once, if anything."""
    places = {leaf.name: i for i, leaf in enumerate(state.manifest.leaves) if leaf.is_frozen}
    if not places:
        return state, None
    own, frozen = changing_part(state), _select(state, list(places.values()))
    manifest = Manifest(frozen.manifest.leaves, places)
    nbytes = sum(leaf.nbytes for leaf in manifest.leaves)
    checksums = map_in_threads(metadata.checksum, frozen.arrays, nbytes)
    digest = xxhash.xxh3_64_intdigest(msgspec.json.encode((manifest, checksums))) >> 1
    referring = replace(own.manifest, recipe=own.manifest.recipe | {KEY: digest})
    return ProgramState(own.step, referring, own.arrays), ProgramState(0, manifest, frozen.arrays)


def join(own: ProgramState, frozen: ProgramState) -> ProgramState:
    """The inverse of `split`."""
    leaves, arrays = list(own.manifest.leaves), list(own.arrays)
    for leaf, array in zip(frozen.manifest.leaves, frozen.arrays, strict=True):
        leaves.insert(frozen.manifest.recipe[leaf.name], leaf)
        arrays.insert(frozen.manifest.recipe[leaf.name], array)
    recipe = {key: value for key, value in own.manifest.recipe.items() if key != KEY}
    manifest = replace(own.manifest, leaves=tuple(leaves), recipe=recipe)
    return ProgramState(own.step, manifest, arrays)


def new_place(checkpoint: Location, own: ProgramState) -> Location:
    """Where a checkpoint's writer puts the frozen arrays. No other writer uses that name."""
    return checkpoint.parent / FOLDER / (_prefix(own) + checkpoint.name)


def find(checkpoint: Location, own: ProgramState) -> Location | None:
    """The finished checkpoint of frozen arrays that this one refers to."""
    for folder in checkpoint.parent / FOLDER, checkpoint / FOLDER:
        for name in folder.children():
            if name.startswith(_prefix(own)) and checkpoint_paths.is_whole(folder / name):
                return folder / name
    return None


def _prefix(own: ProgramState) -> str:
    return f"{own.manifest.recipe[KEY]:016x}-"


def _select(state: ProgramState, indices: Sequence[int]) -> ProgramState:
    manifest = replace(state.manifest, leaves=tuple(state.manifest.leaves[i] for i in indices))
    return ProgramState(state.step, manifest, [state.arrays[i] for i in indices])
