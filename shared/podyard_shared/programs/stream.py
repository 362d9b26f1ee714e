"""`podyard.Stream`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from podyard_proto.parsing import InvalidInput
from podyard_shared.programs.common import Dataset, check_count, check_data


@dataclass(frozen=True)
class Stream:
    """Data that is read in order, from shards whose positions are saved with the job's state."""

    #: `make(shard, shards)` gives a Grain `IterDataset`, a Hugging Face `IterableDataset`, or any
    #: iterator of samples with `get_state` and `set_state`.
    make: Callable[[int, int], Any]
    #: Shard s fills the s-th equal share of each batch. By default, one for each partition.
    shards: int | None = None

    def __post_init__(self) -> None:
        if not callable(self.make):
            raise InvalidInput(
                f"Stream takes a function of (shard, shards), not a {type(self.make).__name__}, "
                "so that each host can open its own shards"
            )
        if self.shards is not None:
            check_count("shards", self.shards)


def check_data_or_stream(data: Dataset | Stream, batch_size: int, partitions: int | None) -> None:
    if not isinstance(data, Stream):
        check_data(data)
    elif (shards := data.shards or partitions) is None:
        raise InvalidInput(
            "a Step's Stream needs `shards`: choose the most workers that the job will have"
        )
    elif batch_size % shards:
        raise InvalidInput(f"batch_size ({batch_size}) must be a multiple of shards ({shards})")
