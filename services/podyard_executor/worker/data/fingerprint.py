"""Telling cheaply whether two hosts, or two runs, have the same data.

A fingerprint covers the length and a bounded number of samples, so it finds data that was built or
ordered differently, and can miss a few changed samples. It takes them as they are before
`transform`, which is free to be random.
"""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import msgspec
import numpy as np
import xxhash

from podyard_executor.worker.data.fields import with_arrays
from podyard_executor.worker.data.samples import Samples
from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.state.arrays import raw_bytes
from podyard_proto.parsing import InvalidInput

#: How many samples are read of data that may be slow to read.
STORED_SAMPLES = 16
#: How many are read of data in memory. Either kind stops early at `_MOST_BYTES`.
_MEMORY_SAMPLES = 512
_MOST_BYTES = 2**26
#: Multiples of this prime, modulo a length, are spread out and fall in step with no pattern.
_STRIDE = 2**61 - 1
_KEY = "data-fingerprints"


class Fingerprint(NamedTuple):
    """What stands for a dataset's content."""

    length: int
    #: It is 0 if there is nothing to compare: an index is unstable, or a sample was unreadable.
    digest: int
    #: An index that gave two different items.
    unstable_index: int | None = None


def take(samples: Samples, first_indices: Sequence[int]) -> Fingerprint:
    """The fingerprint of a dataset, of which a job begins with the samples at `first_indices`.

    Of data that is not in memory only those are read, so that a sample that is slow or hangs
    delays the step that needs it, and not the job's start.
    """
    length, indices = samples.length, first_indices
    if samples.is_in_memory:
        spread = (number * _STRIDE % length for number in range(min(length, _MEMORY_SAMPLES)))
        indices = [*spread, length - 1]
    digests, total_bytes = {}, 0
    for index in dict.fromkeys(indices):
        digests[index], size = _digest(samples, index)
        total_bytes += size
        if total_bytes > _MOST_BYTES:
            break
    # In reverse, an iterator behind the index cannot give the same items again by going round.
    for index in () if samples.is_in_memory else reversed(digests):
        again, _ = _digest(samples, index)
        if digests[index] and again and again != digests[index]:
            return Fingerprint(length, 0, index)
    if not all(digests.values()):
        return Fingerprint(length, 0)
    return Fingerprint(length, xxhash.xxh32_intdigest(b"".join(digests.values())))


def compare_with_rank_0(gang: Gang, own: Mapping[str, Fingerprint]) -> None:
    """Raises `InvalidInput` unless this worker's datasets, given by name, are those of rank 0.

    It costs each worker one request, however many there are.
    """
    if gang.rank == 0:
        gang.set_key(_KEY, msgspec.json.encode(own).decode())
        return
    theirs = msgspec.json.decode(gang.wait_for_key(_KEY), type=dict[str, Fingerprint])
    for name in own.keys() & theirs.keys():
        if how := difference(own[name], theirs[name]):
            raise InvalidInput(
                f"{name} differs between {gang.peers[gang.rank].host} and {gang.peers[0].host}: "
                f"{how}. Every host must build the same data: seed what is random, sort lists of "
                "files, and give all hosts the same files"
            )


def difference(one: Fingerprint, other: Fingerprint) -> str:
    """How two datasets are known to differ, or "" if they are not."""
    if one.length != other.length:
        return f"it has {one.length:,} and {other.length:,} samples"
    if one.digest and other.digest and one.digest != other.digest:
        return "the same indices give other samples"
    return ""


def digest_of(sample: object) -> tuple[bytes, int]:
    """A sample's digest and its size."""
    digest, size = xxhash.xxh3_64(), 0
    for leaf in jax.tree.leaves(with_arrays(sample)):
        content = _content(leaf)
        digest.update(content)
        size += len(content)
    return digest.digest(), size


def _digest(samples: Samples, index: int) -> tuple[bytes, int]:
    """The digest is empty if the sample cannot be read now."""
    try:
        return digest_of(samples.get(index))
    except Exception:  # The step that needs the sample reports this, or tolerates it.
        return b"", 0


def _content(leaf: object) -> bytes | memoryview:
    if isinstance(leaf, str | os.PathLike):
        # A job's folder has another path on each host.
        text = os.fsdecode(leaf)
        return (os.path.basename(text) if os.path.isabs(text) else text).encode(errors="replace")
    if isinstance(leaf, bytes):
        return leaf
    array = np.asarray(leaf)
    # The bytes of any other object are its address.
    return type(leaf).__name__.encode() if array.dtype.hasobject else raw_bytes(array)
