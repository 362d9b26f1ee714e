"""`podyard.Map`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from podyard_proto.parsing import InvalidInput
from podyard_shared.programs.common import (
    Dataset,
    PyTree,
    check_count,
    check_data,
    check_mesh,
    check_partitions,
)


@dataclass(frozen=True, kw_only=True)
class Map:
    """One pass over the data, for evaluation or batch inference. Each sample counts once."""

    #: `fn(state, batch)` gives a pytree with one leading row for each sample.
    fn: Callable[[PyTree, PyTree], PyTree]
    data: Dataset
    batch_size: int
    #: "sum", "average", "max", "min" or "gather"; or a pytree of these, to match `fn`'s.
    aggregate: PyTree = "average"
    #: Equal shares of the batch. By default eight, or one for each device if there are more.
    partitions: int | None = None
    #: `init(key)`, or `init(key, weights)`, gives the state that `fn` is given.
    init: Callable[..., PyTree] | None = None
    weights: Any = None
    transform: Callable[[PyTree, Any], PyTree] | None = None
    #: Skip a partition that raises, and list its samples with the result.
    tolerate_failures: bool = False
    #: As for `Step`, where the state is too large for one device.
    mesh: Mapping[str, int] | None = None
    sharding: Callable[[PyTree, Any], PyTree] | None = None
    batch_axes: str | tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        check_partitions(self.batch_size, 1 if self.partitions is None else self.partitions)
        check_data(self.data)
        if self.weights is not None and self.init is None:
            raise InvalidInput("weights are passed to init(key, weights), but there is no init")
        if self.mesh is not None:
            check_mesh(self.mesh, self.sharding, self.batch_axes)
        elif self.sharding is not None:
            raise InvalidInput('sharding needs a mesh, such as mesh={"data": -1}')


def check_evaluate(evaluate: Mapping[str, Map] | None, eval_every: int | None) -> None:
    if evaluate is not None and not (
        isinstance(evaluate, Mapping)
        and all(isinstance(k, str) and isinstance(v, Map) for k, v in evaluate.items())
    ):
        raise InvalidInput('evaluate must name each Map, as in {"val": podyard.Map(...)}')
    if eval_every is not None:
        check_count("eval_every", eval_every)
        if not evaluate:
            raise InvalidInput("eval_every is set, but there is nothing in evaluate")
