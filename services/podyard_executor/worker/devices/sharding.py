"""A program's mesh and shardings: the numbers of devices that they suit, and arrays on them."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

from podyard_executor.common.threads import map_requests
from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.state.arrays import PyTree
from podyard_executor.worker.state.lazy_arrays import LazyArray
from podyard_proto.parsing import InvalidInput, suggest

#: The free axis is tried at every size up to this one.
_ALL_SIZES_TO = 64
#: Up to this size, it is also tried wherever it divides the batch or a side of one of the arrays.
_LARGEST_AXIS = 2**14


class HostArray(Protocol):
    """An array that can be read a block at a time: one of NumPy's, or one still in storage."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    def __getitem__(self, index: tuple[slice, ...], /) -> NDArray[Any]: ...


def abstract_mesh(axes: Mapping[str, int], free: int = 1) -> AbstractMesh:
    """A mesh of these axes with no devices, whose free axis has the size `free`."""
    sizes = tuple(free if size == -1 else int(size) for size in axes.values())
    return AbstractMesh(sizes, tuple(axes), (AxisType.Auto,) * len(sizes))


@dataclass(frozen=True)
class MeshLayout:
    """A mesh, real or abstract, with the shardings of a program's state and batch on it."""

    #: An `AbstractMesh` if the layout is from `MeshSpec.abstract`, and otherwise a `Mesh`.
    mesh: Any
    #: One for each array of the state.
    shardings: list[NamedSharding]
    batch: NamedSharding

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())


class MeshSpec:
    """A program's mesh axes and sharding rule, from which a `MeshLayout` of any size is made.

    `sharding` is the user's function from the state's `shapes` and a mesh to a tree of partition
    specs. Raises `InvalidInput` if there is no number of devices that the program can run on.
    """

    def __init__(
        self,
        axes: Mapping[str, int],
        sharding: Callable[[PyTree, AbstractMesh], PyTree] | None,
        shapes: PyTree,
        batch_size: int,
        batch_axes: str | Sequence[str] | None = None,
    ) -> None:
        self._axes, self._sharding, self._shapes = dict(axes), sharding, shapes
        self._batch_size = int(batch_size)
        named = next(iter(axes)) if batch_axes is None else batch_axes
        self._batch_axes = (named,) if isinstance(named, str) else tuple(named)
        #: The number of devices when the free axis has size 1.
        self._fixed = math.prod(int(size) for size in axes.values() if size != -1)
        usable, errors = [], []
        for count in self._candidates():
            try:
                self.abstract(count)
                usable.append(count)
            except Exception as error:  # The user's function may refuse a size in its own way.
                errors.append(error)
        if not usable:
            raise errors[0]
        self.device_counts = tuple(usable)

    def abstract(self, count: int) -> MeshLayout:
        """The layout for `count` devices. Raises `InvalidInput` if that many will not do."""
        if count % self._fixed or (count != self._fixed and -1 not in self._axes.values()):
            need = "a multiple of " if -1 in self._axes.values() else ""
            raise InvalidInput(
                f"the mesh {self._axes} needs {need}{self._fixed} devices, not {count}"
            )
        mesh = abstract_mesh(self._axes, count // self._fixed)
        if self._batch_size % (ways := math.prod(mesh.shape[a] for a in self._batch_axes)):
            raise InvalidInput(
                f"batch_size ({self._batch_size}) cannot be split {ways} ways, over "
                f"{' and '.join(map(repr, self._batch_axes))} of the mesh {dict(mesh.shape)}"
            )
        shardings = [NamedSharding(mesh, spec) for spec in self._specs(mesh)]
        return MeshLayout(
            mesh, shardings, NamedSharding(mesh, PartitionSpec(self._batch_axes or None))
        )

    def on(self, devices: Sequence[jax.Device], slices: Sequence[int] | None = None) -> MeshLayout:
        """The layout on these devices. `slices` gives each one's slice, if they do not know it."""
        layout = self.abstract(len(devices))
        shape, names = layout.mesh.axis_sizes, layout.mesh.axis_names
        # The network between slices is slow, and the batch's axes need it least, so they go first.
        order = sorted(range(len(names)), key=lambda axis: names[axis] not in self._batch_axes)
        slices = slices or [getattr(device, "slice_index", 0) for device in devices]
        mesh = Mesh(_grid(shape, devices, slices, order), names, layout.mesh.axis_types)
        shardings = [NamedSharding(mesh, sharding.spec) for sharding in layout.shardings]
        return MeshLayout(mesh, shardings, NamedSharding(mesh, layout.batch.spec))

    def bind(self, gang: Gang) -> MeshLayout:
        """The layout on all the devices of a gang."""
        slices = None
        if gang.members:
            slices = [gang.members[gang.ranks[d.process_index]].share.slice for d in gang.devices]
        with listing_device_counts(self.device_counts):
            return self.on(gang.devices, slices)

    def _candidates(self) -> list[int]:
        """The numbers of devices that are worth trying."""
        if -1 not in self._axes.values():
            return [self._fixed]
        lengths = {n for leaf in jax.tree.leaves(self._shapes) for n in leaf.shape}
        divisors = {
            divisor
            for length in lengths | {self._batch_size}
            for low in range(1, min(math.isqrt(length), _LARGEST_AXIS) + 1)
            for divisor in (low, length // low)
            if length % low == 0 and divisor <= _LARGEST_AXIS
        }
        return [self._fixed * size for size in sorted(divisors.union(range(1, _ALL_SIZES_TO + 1)))]

    def _specs(self, mesh: AbstractMesh) -> Iterator[PartitionSpec]:
        """A spec for each array of the state. The user may give one for a whole subtree."""
        with jax.sharding.use_abstract_mesh(mesh):
            given = self._sharding(self._shapes, mesh) if self._sharding else None
        structure: Any
        specs, structure = jax.tree.flatten_with_path(
            given, is_leaf=lambda node: node is None or isinstance(node, PartitionSpec)
        )
        try:
            subtrees = structure.flatten_up_to(self._shapes)
        except ValueError as error:
            cause = str(error).partition("\n")[0][:300]
            raise InvalidInput(f"sharding must return a tree like the state: {cause}") from None
        for (above, spec), subtree in zip(specs, subtrees, strict=True):
            spec = spec.spec if isinstance(spec, NamedSharding) else spec
            for below, leaf in jax.tree.leaves_with_path(subtree):
                name = "state" + jax.tree_util.keystr(above + below)
                yield _checked(PartitionSpec() if spec is None else spec, name, leaf.shape, mesh)


@contextlib.contextmanager
def listing_device_counts(counts: Sequence[int]) -> Iterator[None]:
    """Adds the numbers of devices that would do to the reason why one does not."""
    try:
        yield
    except InvalidInput as error:
        listed = ", ".join(map(str, counts[:12])) + (", ..." if len(counts) > 12 else "")
        raise InvalidInput(f"{error}; it can run on these numbers of devices: {listed}") from None


def _checked(spec: object, name: str, shape: tuple[int, ...], mesh: AbstractMesh) -> PartitionSpec:
    if not isinstance(spec, PartitionSpec):
        raise InvalidInput(f"sharding gives {name} a {type(spec).__name__}, not a PartitionSpec")
    if len(spec) > len(shape):
        raise InvalidInput(f"sharding gives {name} {spec}, but its shape is only {shape}")
    used: list[str] = []
    for length, entry in zip(shape, spec, strict=False):
        axes = entry if isinstance(entry, tuple) else () if entry is None else (entry,)
        for axis in axes:
            if axis not in mesh.shape:
                hint = suggest(str(axis), mesh.axis_names)
                raise InvalidInput(f"sharding splits {name} over {axis!r}, not in the mesh; {hint}")
            if axis in used:
                raise InvalidInput(f"sharding splits {name} over {axis!r} twice")
            used.append(axis)
        if length % (ways := math.prod(mesh.shape[axis] for axis in axes)):
            raise InvalidInput(
                f"{name}, of shape {shape}, cannot be split {ways} ways by {spec} "
                f"on the mesh {dict(mesh.shape)}"
            )
    return spec


def _grid(
    shape: Sequence[int], devices: Sequence[jax.Device], slices: Sequence[int], order: Sequence[int]
) -> NDArray[np.object_]:
    """Arranges devices in `shape`, with each slice as one block.

    The blocks are laid along the axes in `order`, as many along each as divide it.
    """
    across, left = [1] * len(shape), len(set(slices))
    for axis in order:
        across[axis] = math.gcd(shape[axis], left)
        left //= across[axis]
    within = [size // blocks for size, blocks in zip(shape, across, strict=True)]
    grid = np.empty(shape, object)
    for place, number in zip(np.ndindex(*across), sorted(set(slices)), strict=True):
        own = [device for device, at in zip(devices, slices, strict=True) if at == number]
        block = tuple(
            slice(i * size, (i + 1) * size) for i, size in zip(place, within, strict=True)
        )
        grid[block] = (
            mesh_utils.create_device_mesh(within, own, allow_split_physical_axes=True)
            if own[0].platform == "tpu"
            else np.array(own).reshape(within)
        )
    return grid


def place(array: HostArray, sharding: jax.sharding.Sharding) -> jax.Array:
    """Puts an array on its devices. This host reads only its own shards, each of them once."""
    # JAX asks once for each device, and several may hold the same shard.
    read: dict[str, NDArray[Any]] = {}

    def shard(index: tuple[slice, ...] | None) -> NDArray[Any]:
        if str(index) not in read:
            read[str(index)] = array[index or ()]
        return read[str(index)]

    return jax.make_array_from_callback(array.shape, sharding, shard, array.dtype)


def place_state(
    arrays: Sequence[HostArray | None],
    shardings: Sequence[jax.sharding.Sharding],
    init: Callable[[], Sequence[jax.Array]],
) -> list[jax.Array]:
    """Puts a state on its devices. Where one of `arrays` is `None`, `init`'s is taken instead."""
    fresh = init() if any(array is None for array in arrays) else ()

    def place_leaf(leaf: int) -> jax.Array:
        array = arrays[leaf]
        return fresh[leaf] if array is None else place(array, shardings[leaf])

    leaves = range(len(shardings))
    if any(isinstance(array, LazyArray) and array.in_storage for array in arrays):
        return map_requests(place_leaf, leaves)
    return list(map(place_leaf, leaves))


def global_batch(
    read: Callable[[range], PyTree], size: int, shardings: Sequence[jax.sharding.Sharding]
) -> list[jax.Array]:
    """The leaves of a batch of `size` rows. This host reads only the rows that its devices hold."""
    every_row = range(size)
    wanted = {
        every_row[index[0]]
        for sharding in set(shardings)
        for index in sharding.addressable_devices_indices_map((size,)).values()
        if index
    }
    if every_row in wanted:
        whole = jax.tree.leaves(read(every_row))
        loaded = {rows: [leaf[rows.start : rows.stop] for leaf in whole] for rows in wanted}
    else:
        loaded = {rows: jax.tree.leaves(read(rows)) for rows in wanted}
    some_rows = next(iter(loaded.values()))

    def place_leaf(leaf: int, sharding: jax.sharding.Sharding) -> jax.Array:
        def shard(index: tuple[slice, ...] | None) -> Any:
            assert index
            return loaded[every_row[index[0]]][leaf]

        return jax.make_array_from_callback((size, *some_rows[leaf].shape[1:]), sharding, shard)

    return [place_leaf(leaf, sharding) for leaf, sharding in enumerate(shardings)]
