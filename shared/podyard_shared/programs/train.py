"""`podyard.Train`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from podyard_proto.parsing import InvalidInput
from podyard_shared.programs.common import (
    Dataset,
    PyTree,
    check_optimizer,
    check_partitions,
)
from podyard_shared.programs.distribution import check_distribution
from podyard_shared.programs.hooks import Every, check_hooks
from podyard_shared.programs.map import Map, check_evaluate
from podyard_shared.programs.stream import Stream, check_data_or_stream


@dataclass(frozen=True, kw_only=True)
class Train:
    """Data-parallel training whose result is the same to the bit at any size."""

    #: `init(key)` gives the parameters.
    init: Callable[..., PyTree]
    #: `loss(params, batch, key)` gives one partition's mean loss, or `(loss, metrics)`.
    loss: Callable[..., PyTree]
    #: Any optax transformation.
    optimizer: Any
    data: Dataset | Stream
    #: The global batch, the same at every size of the job.
    batch_size: int
    #: Equal shares of the batch. They are part of the result, and the most devices it can use.
    partitions: int
    shuffle: bool = True
    #: `transform(sample, rng)`, with a NumPy generator seeded by the seed, epoch and index.
    transform: Callable[[PyTree, Any], PyTree] | None = None
    #: "scatter", "broadcast" or "all_gather", for the whole batch or in a dict by field.
    distribution: PyTree = "scatter"
    #: `init` gives `(params, state)`, and `loss(params, state, batch, key)` gives
    #: `(loss, metrics, state)`.
    mutable: bool = False
    #: Pretrained arrays, passed as `init(key, weights)`.
    weights: Any = None
    #: Each is given what `init` gives, as it is now: every `eval_every` steps, and at the end.
    evaluate: Mapping[str, Map] | None = None
    eval_every: int | None = None
    #: `frozen(path)` says whether a parameter stays as it is. `path` is its keys, joined by "/".
    frozen: Callable[[str], bool] | None = None
    #: False gives up the same bits at any size, for the compiler's own all-reduce and GPU kernels.
    exact: bool = True
    #: Functions that rank 0 calls between steps.
    hooks: Sequence[Every] = ()

    def __post_init__(self) -> None:
        check_hooks(self.hooks)
        check_partitions(self.batch_size, self.partitions)
        check_data_or_stream(self.data, self.batch_size, self.partitions)
        if not (self.frozen is None or callable(self.frozen)):
            raise InvalidInput(
                "frozen must be a function of a parameter's path, such as "
                f'lambda path: "lora" not in path; it is a {type(self.frozen).__name__}'
            )
        if not isinstance(self.exact, bool):
            raise InvalidInput(f"exact must be True or False, not {self.exact!r}")
        check_optimizer(self.optimizer)
        check_distribution(self.distribution)
        check_evaluate(self.evaluate, self.eval_every)
