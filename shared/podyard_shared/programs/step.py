"""`podyard.Step`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from podyard_proto.parsing import InvalidInput, suggest
from podyard_shared.programs.common import Dataset, check_count, check_data
from podyard_shared.programs.distribution import check_distribution


@dataclass(frozen=True, kw_only=True)
class Step:
    """Your own step function over a named mesh, with a state that may be sharded.

    Results at different sizes agree within rounding, not to the bit.
    """

    #: `init(key)`, or `init(key, weights)`, gives the whole state.
    init: Callable[..., Any]
    #: `step(state, batch, key)` gives `(state, metrics)`. It is jitted, and `state` is donated.
    step: Callable[..., Any]
    data: Dataset
    #: The global batch, the same at every size of the job.
    batch_size: int
    #: The size of each axis, busiest last. One may be -1, which takes the remaining devices.
    mesh: Mapping[str, int] = field(default_factory=lambda: {"data": -1})
    #: `sharding(shapes, mesh)` gives a `PartitionSpec` for each array. By default, replicated.
    sharding: Callable[[Any, Any], Any] | None = None
    #: The axes that the batch is split over; by default the first.
    batch_axes: str | Sequence[str] | None = None
    #: "scatter", "broadcast" or "all_gather", for the whole batch or in a dict by field.
    distribution: Any = "scatter"
    shuffle: bool = True
    #: `transform(sample, rng)`, with a NumPy generator seeded by the seed, epoch and index.
    transform: Callable[[Any, Any], Any] | None = None
    #: Pretrained arrays, such as a safetensors file. Each host reads only its own shards.
    weights: Any = None

    def __post_init__(self) -> None:
        check_count("batch_size", self.batch_size)
        check_data(self.data)
        check_mesh(self.mesh, self.sharding, self.batch_axes)
        check_distribution(self.distribution)


def check_mesh(
    mesh: Mapping[str, int], sharding: object, batch_axes: str | Sequence[str] | None = None
) -> None:
    if not (isinstance(mesh, Mapping) and mesh and all(isinstance(name, str) for name in mesh)):
        raise InvalidInput(f'mesh must give each axis a size, as in {{"data": -1}}, not {mesh!r}')
    for name, size in mesh.items():
        if not isinstance(size, Integral) or not (int(size) >= 1 or size == -1):
            raise InvalidInput(f"the mesh's axis {name!r} needs a whole size or -1, not {size!r}")
    if list(mesh.values()).count(-1) > 1:
        raise InvalidInput(f"only one axis of the mesh may be -1, but it is {dict(mesh)}")
    if sharding is not None and not callable(sharding):
        raise InvalidInput("sharding must be a function of (shapes, mesh)")
    names = [batch_axes] if isinstance(batch_axes, str) else list(batch_axes or ())
    for name in names:
        if name not in mesh:
            raise InvalidInput(f"batch_axes: the mesh has no axis {name!r}; {suggest(name, mesh)}")
        if names.count(name) > 1:
            raise InvalidInput(f"batch_axes names {name!r} twice")
