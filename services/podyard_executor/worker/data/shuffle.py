"""Which samples a step takes. Only the seed and the step decide, never the rank or the size."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]

_ROUNDS = 32
#: `_permute` takes half a millisecond even for one position, so it is given this many at a time.
_BLOCK = 512


class SampleId(NamedTuple):
    """A sample's index in its dataset, and the epoch in which it is read."""

    epoch: int
    index: int  # type: ignore[assignment]  # It hides `tuple.index`.


def samples(seed: int, length: int, positions: range, *, shuffle: bool) -> list[SampleId]:
    """The sample at each position of the endless stream that epoch after epoch makes."""
    if not shuffle:
        return [SampleId(*divmod(position, length)) for position in positions]
    return [
        SampleId(position // length, _block(seed, length, position // _BLOCK)[position % _BLOCK])
        for position in positions
    ]


@functools.lru_cache(maxsize=8)
def _block(seed: int, length: int, number: int) -> list[int]:
    """The index of the sample at each position of one block of the stream."""
    positions = range(number * _BLOCK, (number + 1) * _BLOCK)
    epochs, offsets = np.array([divmod(position, length) for position in positions], np.uint64).T
    indices: list[int] = _permute(seed, length, epochs, offsets).tolist()
    return indices


def _permute(seed: int, length: int, epochs: Words, offsets: Words) -> Words:
    """The swap-or-not shuffle (Hoang, Morris and Rogaway, 2012): any length, and no table.

    Each round pairs x with pivot - x, and a coin that both of them see says whether they swap.
    """
    size = np.uint64(length)
    rounds = np.arange(_ROUNDS, dtype=np.uint64)[:, None] + np.uint64(seed << 32)
    keys = _mix(_mix(rounds) + epochs)
    for key, pivot in zip(keys, _mix(keys) % size + size, strict=True):
        partners = (pivot - offsets) % size
        coins = _mix(np.maximum(offsets, partners) ^ key) & np.uint64(1)
        offsets = np.where(coins, partners, offsets)
    return offsets


def _mix(words: Words) -> Words:
    """SplitMix64's finaliser."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))
