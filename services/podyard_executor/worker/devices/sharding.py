"""A program's mesh and shardings: which numbers of devices they divide, and on which devices."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from podyard_executor.worker.devices.gang import Gang
from podyard_proto.parsing import InvalidInput, suggest

#: The free axis is tried at every size up to the first, and beyond it where it divides something.
_ALL_SIZES_TO = 64
_LARGEST_AXIS = 2**14


def abstract_mesh(axes: Mapping[str, int], free: int = 1) -> AbstractMesh:
    sizes = tuple(free if size == -1 else int(size) for size in axes.values())
    return AbstractMesh(sizes, tuple(axes), (AxisType.Auto,) * len(sizes))


@dataclass(frozen=True)
class MeshLayout:
    """An arrangement on devices, or on the abstract mesh that stands for them."""

    mesh: Any
    #: For each array of the state.
    shardings: list[NamedSharding]
    batch: NamedSharding

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())


class Arrangement:
    """Raises `InvalidInput` if there is no number of devices that it can run on."""

    def __init__(
        self,
        axes: Mapping[str, int],
        sharding: Callable[[Any, Any], Any] | None,
        shapes: Any,
        batch_size: int,
        batch_axes: str | Sequence[str] | None = None,
    ) -> None:
        self._axes, self._sharding, self._shapes = dict(axes), sharding, shapes
        self._batch_size = int(batch_size)
        named = next(iter(axes)) if batch_axes is None else batch_axes
        self._batch_axes = (named,) if isinstance(named, str) else tuple(named)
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
        """Raises `InvalidInput` with the reason why that many devices will not do."""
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

    def on(self, devices: Sequence[Any], slices: Sequence[int] | None = None) -> MeshLayout:
        """`slices` has each device's, where the devices do not know it themselves."""
        layout = self.abstract(len(devices))
        shape, names = layout.mesh.axis_sizes, layout.mesh.axis_names
        # Only the batch's axes can bear the slow network between slices.
        order = sorted(range(len(names)), key=lambda axis: names[axis] not in self._batch_axes)
        slices = slices or [getattr(device, "slice_index", 0) for device in devices]
        mesh = Mesh(_grid(shape, devices, slices, order), names, layout.mesh.axis_types)
        shardings = [NamedSharding(mesh, sharding.spec) for sharding in layout.shardings]
        return MeshLayout(mesh, shardings, NamedSharding(mesh, layout.batch.spec))

    def bind(self, gang: Gang) -> MeshLayout:
        slices = [
            gang.members[gang.ranks[device.process_index]].share.slice if gang.members else 0
            for device in gang.devices
        ]
        with explained(self.device_counts):
            return self.on(gang.devices, slices)

    def _candidates(self) -> list[int]:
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
def explained(counts: Sequence[int]) -> Iterator[None]:
    """Adds the numbers of devices that would do to the reason why one does not."""
    try:
        yield
    except InvalidInput as error:
        listed = ", ".join(map(str, counts[:12])) + (", ..." if len(counts) > 12 else "")
        raise InvalidInput(f"{error}; it can run on these numbers of devices: {listed}") from None


def _checked(spec: Any, name: str, shape: tuple[int, ...], mesh: AbstractMesh) -> PartitionSpec:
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
    shape: Sequence[int], devices: Sequence[Any], slices: Sequence[int], order: Sequence[int]
) -> Any:
    """Each slice is a block of the mesh. The axes that cross slices are taken in `order`."""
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


def place(array: Any, sharding: Any) -> Any:
    """A global array, of which this host reads only its own shards, each of them once."""
    read: dict[str, Any] = {}
    shards = []
    for device, index in sharding.addressable_devices_indices_map(array.shape).items():
        if str(index) not in read:
            read[str(index)] = array[index]
        shards.append(jax.device_put(read[str(index)], device))
    return jax.make_array_from_single_device_arrays(
        array.shape, sharding, shards, dtype=array.dtype
    )


def start(
    arrays: Sequence[Any], shardings: Sequence[Any], init: Callable[[], Sequence[Any]]
) -> list[Any]:
    """The state on its devices: from `arrays`, or where one is `None`, from `init`."""
    made = init() if any(array is None for array in arrays) else arrays
    return [
        fresh if array is None else place(array, sharding)
        for array, fresh, sharding in zip(arrays, made, shardings, strict=True)
    ]


def global_batch(read: Callable[[range], Any], size: int, shardings: Sequence[Any]) -> list[Any]:
    """The leaves of a batch of `size` rows. This host reads only those that its devices hold."""
    wanted = {
        sharding: {
            device: range(size)[index[0]]
            for device, index in sharding.addressable_devices_indices_map((size,)).items()
        }
        for sharding in set(shardings)
    }
    runs = {rows for by_device in wanted.values() for rows in by_device.values()}
    if range(size) in runs:
        whole = jax.tree.leaves(read(range(size)))
        loaded = {rows: [leaf[rows.start : rows.stop] for leaf in whole] for rows in runs}
    else:
        loaded = {rows: jax.tree.leaves(read(rows)) for rows in runs}
    leaves = []
    for leaf, sharding in enumerate(shardings):
        shards = [jax.device_put(loaded[rows][leaf], d) for d, rows in wanted[sharding].items()]
        shape = (size, *shards[0].shape[1:])
        leaves.append(jax.make_array_from_single_device_arrays(shape, sharding, shards))
    return leaves
