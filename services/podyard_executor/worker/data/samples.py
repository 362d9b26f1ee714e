"""A dataset's samples, through the host's cache."""

import contextlib
import pickle

import xxhash

from podyard_executor.common.sample_cache import SampleCache
from podyard_executor.worker.data import sources
from podyard_executor.worker.state.arrays import PyTree


class Samples:
    """A dataset, read through the host's sample cache once it is given one."""

    def __init__(self, data: sources.Source, name: str) -> None:
        """`name` tells a program's datasets apart in the cache."""
        self._data = sources.as_dataset(data)
        self.length = len(self._data)
        self.is_in_memory = sources.is_in_memory(self._data)
        self._cache: SampleCache | None = None
        self._id = xxhash.xxh32_intdigest(name.encode())
        #: False for data that is in memory already, which caching would only duplicate.
        self.worth_caching = not self.is_in_memory

    def use_cache(self, cache: SampleCache) -> None:
        self._cache = cache

    def get(self, index: int) -> PyTree:
        cache = self._cache
        if cache is None or not self.worth_caching:
            return self._data[index]
        cache.lengths[self._id] = self.length
        if (stored := cache.get(self._id, index)) is not None:
            return pickle.loads(stored)
        sample = self._data[index]
        with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
            cache.put(self._id, index, pickle.dumps(sample, pickle.HIGHEST_PROTOCOL))
        return sample
