"""What a stream's `make` may return, as one kind of iterator.

Libraries are known by their methods and their classes' names, because none need be installed.
"""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

from podyard_executor.worker.state.arrays import PyTree
from podyard_proto.parsing import InvalidInput
from podyard_shared.programs import Stream


class ShardIterator:
    """The samples of one shard, from an object with `get_state` and `set_state`."""

    #: What the job's status should say of this kind of iterator.
    warning = ""

    def __init__(self, source: Any) -> None:
        self.source = source
        self._samples: Iterator[PyTree] | None = None

    def __iter__(self) -> Iterator[PyTree]:
        return self

    def __next__(self) -> PyTree:
        # A source may look at its state as iteration begins, so that waits for `set_state`.
        if self._samples is None:
            self._samples = self.source if hasattr(self.source, "__next__") else iter(self.source)
        return next(self._samples)

    def get_state(self) -> object:
        return self.source.get_state()

    def set_state(self, state: Any) -> None:
        """It may be called only before the first sample is taken."""
        self.source.set_state(state)


class _WithStateDict(ShardIterator):
    """Hugging Face's names for the same two methods."""

    def get_state(self) -> object:
        return self.source.state_dict()

    def set_state(self, state: Any) -> None:
        self.source.load_state_dict(state)


class _Replayed(ShardIterator):
    """A Hugging Face stream whose own state would lose samples. Its state is only a count."""

    warning = (
        "Hugging Face cannot save a shuffle buffer, or a batched map over tables. So that no "
        "sample is lost, each recovery reads the stream again from its start, which takes ever "
        "longer; shuffle the files beforehand, or use Grain's WindowShuffleIterDataset"
    )
    _taken = 0

    def __next__(self) -> PyTree:
        sample = super().__next__()
        self._taken += 1
        return sample

    def get_state(self) -> object:
        return self._taken

    def set_state(self, state: Any) -> None:
        for _ in itertools.islice(self, state):
            pass


def open_shard(stream: Stream, shard: int, shards: int) -> ShardIterator:
    """Raises `InvalidInput`, with the way forward, if the shard's position could not be saved."""
    made = stream.make(shard, shards)
    classes = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(made).__mro__}
    if ("datasets", "IterableDatasetDict") in classes:
        raise InvalidInput(f"the stream has the splits {list(made)}; return one, as in ['train']")
    if ("datasets", "IterableDataset") in classes:
        # Shards that are cut from one dataset share its stages, and those hold the state. The rest
        # cannot be copied deeply: it has a global cache that grows as it is copied.
        fields = vars(made) | {"_ex_iterable": copy.deepcopy(made._ex_iterable)}
        made = copy.copy(made)
        made.__dict__ = fields  # Its `__setstate__` shares even the original's `__dict__`.
        return (_Replayed if _loses_samples(made._ex_iterable) else _WithStateDict)(made)
    if _has(made, "get_state", "set_state"):
        return ShardIterator(made)
    if _has(made, "state_dict", "load_state_dict"):
        return _WithStateDict(made)
    if _has(made, "__iter__") and _has(iterator := iter(made), "get_state", "set_state"):
        return ShardIterator(iterator)
    raise InvalidInput(
        f"the stream's `make` returned a {type(made).__name__}, which has no state, so a recovery "
        "would lose or repeat samples. Return a Grain IterDataset, a Hugging Face IterableDataset "
        "(IterableDataset.from_generator takes a generator function), or an iterator with "
        "get_state() and set_state(state). Data with a length needs no Stream"
    )


def _has(thing: object, *methods: str) -> bool:
    return all(hasattr(thing, method) for method in methods)


def _loses_samples(stage: Any) -> bool:
    """Whether a Hugging Face stream has a stage that its documentation says resumes inexactly."""
    kind = type(stage).__name__
    if kind == "BufferShuffledExamplesIterable":
        return True
    formatting = getattr(stage, "formatting", None)
    if kind == "MappedExamplesIterable" and stage.batched and formatting and formatting.is_table:
        return True
    inputs = [stage.ex_iterable] if hasattr(stage, "ex_iterable") else []
    return any(map(_loses_samples, getattr(stage, "ex_iterables", inputs)))
