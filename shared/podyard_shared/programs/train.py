"""`podyard.Train`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from podyard_shared.programs.common import Dataset, check_data, check_optimizer, check_partitions


@dataclass(frozen=True, kw_only=True)
class Train:
    """Data-parallel training whose result is the same to the bit at any size."""

    #: `init(key)` gives the parameters.
    init: Callable[..., Any]
    #: `loss(params, batch, key)` gives one partition's mean loss, or `(loss, metrics)`.
    loss: Callable[..., Any]
    #: Any optax transformation.
    optimizer: Any
    data: Dataset
    #: The global batch, the same at every size of the job.
    batch_size: int
    #: Equal shares of the batch. They are part of the result, and the most devices it can use.
    partitions: int
    shuffle: bool = True
    #: `transform(sample, rng)`, with a NumPy generator seeded by the seed, epoch and index.
    transform: Callable[[Any, Any], Any] | None = None

    def __post_init__(self) -> None:
        check_partitions(self.batch_size, self.partitions)
        check_data(self.data)
        check_optimizer(self.optimizer)
