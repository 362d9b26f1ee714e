"""What the forms of program have in common."""

from numbers import Integral
from typing import Any, NamedTuple, Protocol

from podyard_proto.parsing import InvalidInput


class Dataset(Protocol):
    """A list, an array, a Grain source: anything whose items are pytrees of arrays."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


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
    if not all(hasattr(data, method) for method in ("__len__", "__getitem__")):
        kind = type(data).__name__
        raise InvalidInput(f"data needs __len__ and __getitem__, which a {kind} lacks")
    if len(data) == 0:
        raise InvalidInput("data is empty")


def check_optimizer(optimizer: object) -> None:
    if not all(hasattr(optimizer, method) for method in ("init", "update")):
        raise InvalidInput("optimizer must be an optax transformation, as optax.adam(1e-3) is")
