"""A dataset's samples, through the host's cache."""

import contextlib
import pickle

import jax
import numpy as np
import xxhash

from podyard_executor.common.sample_cache import SampleCache
from podyard_executor.worker.state.arrays import PyTree
from podyard_shared.programs import Dataset


class Samples:
    """A dataset, read through the host's sample cache once it is given one."""

    def __init__(self, data: Dataset, name: str) -> None:
        """`name` tells a program's datasets apart in the cache."""
        # Indexing a JAX array would compile and run a program for every sample.
        self._data: Dataset = np.asarray(data) if isinstance(data, jax.Array) else data
        self.length = len(data)
        self._cache: SampleCache | None = None
        self._id = xxhash.xxh32_intdigest(name.encode())
        #: False for data that is in memory already, which caching would only duplicate.
        self.worth_caching = type(self._data) not in (list, tuple, np.ndarray)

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
