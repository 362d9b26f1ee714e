"""`podyard.Pipeline`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from podyard_proto.parsing import InvalidInput
from podyard_shared.programs.common import (
    Dataset,
    PyTree,
    check_data,
    check_optimizer,
    check_partitions,
)
from podyard_shared.programs.hooks import Every, check_hooks


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    """Training of a model given as stages, each on a group of devices of its own."""

    #: `init(key)`, or `init(key, weights)`, gives a list: each stage's parameters.
    init: Callable[..., PyTree]
    #: `stage(params, x, key)` gives the next one's `x`, with a row per sample. The first gets the
    #: partition itself.
    stages: Sequence[Callable[..., PyTree]]
    #: `loss(output, batch)` gives one partition's mean loss, or `(loss, metrics)`.
    loss: Callable[..., PyTree]
    #: An optax transformation, which each stage applies to its own parameters.
    optimizer: Any
    data: Dataset
    #: The global batch, the same at every size of the job.
    batch_size: int
    #: The micro-batches: equal shares of the batch that follow each other through the stages.
    partitions: int
    #: Clips the gradient to this norm, taken over all stages.
    clip_norm: float | None = None
    shuffle: bool = True
    #: `transform(sample, rng)`, with a NumPy generator seeded by the seed, epoch and index.
    transform: Callable[[PyTree, Any], PyTree] | None = None
    #: Pretrained arrays, such as a safetensors file. A host reads only its own stages'.
    weights: Any = None
    #: Functions that rank 0 calls between steps.
    hooks: Sequence[Every] = ()

    def __post_init__(self) -> None:
        check_hooks(self.hooks)
        stages, norm = self.stages, self.clip_norm
        if not (isinstance(stages, Sequence) and stages and all(map(callable, stages))):
            raise InvalidInput("stages must be a list of functions of (params, x, key)")
        if norm is not None and not (isinstance(norm, Real) and norm > 0):
            raise InvalidInput(f"clip_norm must be a number above 0, not {norm!r}")
        check_partitions(self.batch_size, self.partitions)
        check_data(self.data)
        check_optimizer(self.optimizer)
