"""A first look at a stream: an example of its samples, and whether its state can be trusted."""

import contextlib
import itertools
import os
import pickle
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import numpy as np
import xxhash

from podyard_executor.worker.data import fingerprint
from podyard_executor.worker.data.fields import with_arrays
from podyard_executor.worker.data.streams.iterators import ShardIterator, open_shard
from podyard_executor.worker.devices import jax_internals
from podyard_executor.worker.state.arrays import PyTree
from podyard_proto.parsing import InvalidInput
from podyard_shared.programs import Stream

#: How many samples are compared between two readings.
_COMPARED = 8
#: The most that the positions of all shards may take together. Each snapshot holds them.
_MOST_POSITION_BYTES = 2**24


class Findings(NamedTuple):
    """What a stream's first samples show."""

    #: The first sample, after `transform`.
    example: PyTree
    digest: int
    #: For the job's status, by topic.
    warnings: dict[str, str]


def probe(stream: Stream, shards: int, transform: Callable[[PyTree], PyTree]) -> Findings:
    """Raises `InvalidInput` if the stream is empty, or does not resume where it was.

    Readers start threads, and a template that has any cannot fork its workers. So this reads in a
    child process wherever one can be forked.
    """
    if threading.active_count() == 1 and not jax_internals.backend_is_open():
        with tempfile.TemporaryFile() as answer:
            with warnings.catch_warnings(action="ignore"):
                pid = os.fork()
            if pid == 0:
                with contextlib.suppress(BaseException):
                    pickle.dump(_look(stream, shards, transform), answer)
                    answer.flush()
                    os._exit(0)
                os._exit(1)
            if os.waitpid(pid, 0)[1] == 0:
                answer.seek(0)
                findings: Findings = pickle.load(answer)
                return findings
    # If the child failed, this raises the same error with its traceback.
    return _look(stream, shards, transform)


def position_of(iterator: ShardIterator, shards: int) -> bytes:
    """An iterator's state, in a form that its later reading does not change."""
    state = iterator.get_state()
    try:
        position = pickle.dumps(state, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InvalidInput(f"the stream's state cannot be pickled: {error}") from None
    if len(position) > (most := _MOST_POSITION_BYTES // shards):
        raise InvalidInput(
            f"the state of a shard of the stream takes {len(position):,} bytes, and with {shards} "
            f"shards may take {most:,}; keep offsets in it, not samples"
        )
    return position


def _look(stream: Stream, shards: int, transform: Callable[[PyTree], PyTree]) -> Findings:
    iterator = open_shard(stream, 0, shards)
    for first in iterator:
        first_digest = fingerprint.digest_of(first)[0]
        example = jax.tree.map(_detached, with_arrays(transform(first)))
        break
    else:
        raise InvalidInput(f"shard 0 of the stream's {shards} is empty")
    position, following = position_of(iterator, shards), _digests(iterator)

    resumed = open_shard(stream, 0, shards)
    resumed.set_state(pickle.loads(position))
    if _digests(resumed) != following:
        raise InvalidInput(
            "the stream does not resume where it was: a new iterator that is given the state of "
            "another yields other samples. Seed all that is random in `make`, and put all that "
            "changes, such as a buffer, in the state"
        )

    found, beginning = {"replayed": iterator.warning}, [first_digest, *following][:_COMPARED]
    can_tell = shards > 1 and len(set(beginning)) > 1
    if can_tell and _digests(open_shard(stream, 1, shards)) == beginning:
        found["shards"] = (
            "shards 0 and 1 of the stream begin with the same samples; `make(shard, shards)` "
            "must give each shard its own part of the data"
        )
    digest = xxhash.xxh32_intdigest(b"".join(beginning))
    return Findings(example, digest, {topic: text for topic, text in found.items() if text})


def _digests(samples: Iterable[PyTree]) -> list[bytes]:
    return [fingerprint.digest_of(sample)[0] for sample in itertools.islice(samples, _COMPARED)]


def _detached(leaf: object) -> object:
    """A JAX array would open the backend of the process that unpickled it."""
    return np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf
