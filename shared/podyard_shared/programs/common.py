"""What the forms of program have in common."""

import os
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple, Protocol

from podyard_proto.parsing import InvalidInput, suggest

#: Arrays, or dicts, lists and tuples of them at any depth. JAX itself has no type for this.
PyTree = Any


class Dataset(Protocol):
    """A list, an array, a Grain source: anything whose items are pytrees of arrays."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> PyTree: ...


class Mean(NamedTuple):
    """A weighted mean over the whole batch: the sum of `total` over the sum of `weight`.

    A masked loss needs it, because a mean of the partitions' means would weigh them wrongly.
    """

    total: Any
    weight: Any


def check_count(name: str, value: object) -> None:
    if not isinstance(value, Integral) or int(value) < 1:
        raise InvalidInput(f"{name} must be a whole number of at least 1, not {value!r}")


def check_partitions(batch_size: int, partitions: int) -> None:
    check_count("batch_size", batch_size)
    check_count("partitions", partitions)
    if batch_size % partitions:
        raise InvalidInput(
            f"batch_size ({batch_size}) must be a multiple of partitions ({partitions})"
        )


def check_data(data: Dataset) -> None:
    kind = type(data).__name__
    if isinstance(data, str | os.PathLike):
        raise InvalidInput(f"data must hold the samples, not name them; open {str(data)!r:.80}")
    if not all(hasattr(data, method) for method in ("__len__", "__getitem__")):
        raise InvalidInput(
            f"data needs __len__ and __getitem__, which a {kind} lacks; pass the dataset behind "
            "it, before any batching or streaming, or list(data) if that fits in memory. "
            "Train and Step also take a podyard.Stream"
        )
    try:
        length = len(data)
    except TypeError as error:
        raise InvalidInput(f"data is a {kind} with no length; pass an array of rows") from error
    if length == 0:
        raise InvalidInput("data is empty")


def check_optimizer(optimizer: object) -> None:
    if not all(hasattr(optimizer, method) for method in ("init", "update")):
        raise InvalidInput("optimizer must be an optax transformation, as optax.adam(1e-3) is")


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
