"""`podyard.Step`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from podyard_shared.programs.common import Dataset, PyTree, check_count, check_mesh
from podyard_shared.programs.distribution import check_distribution
from podyard_shared.programs.hooks import Every, check_hooks
from podyard_shared.programs.map import Map, check_evaluate
from podyard_shared.programs.stream import Stream, check_data_or_stream


@dataclass(frozen=True, kw_only=True)
class Step:
    """Your own step function over a named mesh, with a state that may be sharded.

    Results at different sizes agree within rounding, not to the bit.
    """

    #: `init(key)`, or `init(key, weights)`, gives the whole state.
    init: Callable[..., PyTree]
    #: `step(state, batch, key)` gives `(state, metrics)`. It is jitted, and `state` is donated.
    step: Callable[..., PyTree]
    data: Dataset | Stream
    #: The global batch, the same at every size of the job.
    batch_size: int
    #: The size of each axis, busiest last. One may be -1, which takes the remaining devices.
    mesh: Mapping[str, int] = field(default_factory=lambda: {"data": -1})
    #: `sharding(shapes, mesh)` gives a `PartitionSpec` for each array. By default, replicated.
    sharding: Callable[[PyTree, Any], PyTree] | None = None
    #: The axes that the batch is split over; by default the first.
    batch_axes: str | Sequence[str] | None = None
    #: "scatter", "broadcast" or "all_gather", for the whole batch or in a dict by field.
    distribution: PyTree = "scatter"
    shuffle: bool = True
    #: `transform(sample, rng)`, with a NumPy generator seeded by the seed, epoch and index.
    transform: Callable[[PyTree, Any], PyTree] | None = None
    #: Pretrained arrays, such as a safetensors file. Each host reads only its own shards.
    weights: Any = None
    #: Each is given the live state, on the same mesh: every `eval_every` steps, and at the end.
    evaluate: Mapping[str, Map] | None = None
    eval_every: int | None = None
    #: Functions that rank 0 calls between steps.
    hooks: Sequence[Every] = ()

    def __post_init__(self) -> None:
        check_hooks(self.hooks)
        check_count("batch_size", self.batch_size)
        check_data_or_stream(self.data, self.batch_size, None)
        check_mesh(self.mesh, self.sharding, self.batch_axes)
        check_distribution(self.distribution)
        check_evaluate(self.evaluate, self.eval_every)
