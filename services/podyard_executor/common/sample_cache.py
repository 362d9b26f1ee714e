"""A job's cache of samples on one host.

Like a snapshot slot it is an anonymous file that the executor holds open, so it outlives every
worker. It is a header, a hash table, and a ring of records that are chained newest first:

    header | buckets | ... tail -> oldest record ... newest record -> head ...

Positions only grow, so whatever lies before `tail` is gone, and nothing is ever unlinked. A record
is whole before its bucket points to it. So a worker may be killed at any moment, at the cost of
one record at most.

When the ring is full, the oldest record is either dropped or moved to the head:

- `lru` keeps it if it was used since it was last there (the clock algorithm).
- `adaptive` keeps it, and turns the newcomer away, unless it has been idle for several epochs.
  An epoch uses each sample once, so no sample is worth more than one that is already held.
"""

import mmap
import os
import struct
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from podyard_executor.common.snapshot_slots import anonymous_file
from podyard_proto.job import Cache

# The header's four numbers, by their position.
_HITS, _MISSES, _TAIL, _HEAD = range(4)
_HEADER = struct.Struct("4Q")
#: A record begins with its last use, index, dataset and size, and a link to its bucket's next.
_RECORD = struct.Struct("QQIIQ")
_BYTES_PER_BUCKET = 1024
_LEAST_BYTES = 1024
#: In a shuffled run, two uses of a sample are at most two epochs apart.
_IDLE_EPOCHS = 3
# Bounds the work of one `put` under `lru`: after this many moves, the oldest record is dropped.
_MOST_MOVES = 64


class CacheUsage(NamedTuple):
    """A cache's counters, which the executor reads while a worker uses the cache."""

    hits: int
    misses: int
    bytes: int

    @property
    def hit_rate(self) -> float | None:
        return self.hits / (self.hits + self.misses) if self.hits + self.misses else None


def create(settings: Cache) -> int | None:
    """The descriptor of an empty cache. It takes memory only as it fills."""
    size = int(settings.size_gb * 1e9)
    if settings.policy == "none" or size < _LEAST_BYTES:
        return None
    fd = anonymous_file("podyard-cache")
    try:
        os.ftruncate(fd, size)
    except OSError:  # Over the limit on a file's size. The job is only slower without.
        os.close(fd)
        return None
    return fd


def usage(fd: int) -> CacheUsage:
    hits, misses, tail, head = _HEADER.unpack(os.pread(fd, _HEADER.size, 0))
    return CacheUsage(hits, misses, max(0, head - tail))


def metrics(host: str, caches: Mapping[str, int]) -> Iterator[Metric]:
    """Prometheus metrics of a host's caches. `caches` has each cache's descriptor, by job id."""
    labels = "host", "job_id"
    families: tuple[CounterMetricFamily | GaugeMetricFamily, ...] = (
        CounterMetricFamily("podyard_cache_hits", "Samples found in the cache.", labels=labels),
        CounterMetricFamily("podyard_cache_misses", "Samples read from the data.", labels=labels),
        GaugeMetricFamily("podyard_cache_bytes", "What the cache holds.", labels=labels),
    )
    for job_id, fd in caches.items():
        for family, value in zip(families, usage(fd), strict=True):
            family.add_metric([host, job_id], value)
    yield from families


class SampleCache:
    """A worker's access to the cache's file, for one thread of one process at a time."""

    def __init__(self, fd: int, policy: str) -> None:
        memory = memoryview(mmap.mmap(fd, 0))
        ring_at = _HEADER.size + 8 * (len(memory) // _BYTES_PER_BUCKET)
        self._header = memory[: _HEADER.size].cast("Q")
        #: Each bucket links to its newest record. A link is a position plus one, so 0 is no record.
        self._buckets = memory[_HEADER.size : ring_at].cast("Q")
        self._ring = memory[ring_at:]
        self._adaptive = policy == "adaptive"
        #: The length of each dataset, which tells how long an epoch is.
        self.lengths: dict[int, int] = {}

    def get(self, dataset: int, index: int) -> bytes | None:
        link, tail = self._buckets[self._bucket(dataset, index)], self._header[_TAIL]
        while link > tail:
            at = link - 1
            _, its_index, its_dataset, size, link = _RECORD.unpack(self._read(at, _RECORD.size))
            if its_index == index and its_dataset == dataset:
                self._header[_HITS] += 1
                self._write(at, struct.pack("Q", self._now))
                return self._read(at + _RECORD.size, size)
        self._header[_MISSES] += 1
        return None

    def put(self, dataset: int, index: int, data: bytes) -> None:
        """Offer a sample that `get` did not find."""
        if len(data) < 2**32 and self._make_room(_RECORD.size + len(data)):
            self._append(dataset, index, data, self._now if self._adaptive else 0)

    @property
    def _now(self) -> int:
        """The cache's clock, which counts lookups."""
        return self._header[_HITS] + self._header[_MISSES]

    def _make_room(self, needed: int) -> bool:
        """Evict until `needed` bytes are free. Returns false if the new sample is turned away."""
        header, moves = self._header, 0
        if needed > len(self._ring):
            return False
        while header[_HEAD] - header[_TAIL] + needed > len(self._ring):
            at = header[_TAIL]
            used, index, dataset, size, _ = _RECORD.unpack(self._read(at, _RECORD.size))
            if self._adaptive:
                keep = self._now - used <= _IDLE_EPOCHS * sum(self.lengths.values())
            else:
                keep = used and moves < _MOST_MOVES
            data = self._read(at + _RECORD.size, size) if keep else b""
            header[_TAIL] = at + _RECORD.size + size
            if keep:
                self._append(dataset, index, data, used if self._adaptive else 0)
                if self._adaptive:
                    return False
                moves += 1
        return True

    def _append(self, dataset: int, index: int, data: bytes, used: int) -> None:
        at, bucket = self._header[_HEAD], self._bucket(dataset, index)
        self._write(at, _RECORD.pack(used, index, dataset, len(data), self._buckets[bucket]))
        self._write(at + _RECORD.size, data)
        self._header[_HEAD] = at + _RECORD.size + len(data)
        self._buckets[bucket] = at + 1

    def _bucket(self, dataset: int, index: int) -> int:
        return (index + dataset) % len(self._buckets)

    def _read(self, position: int, size: int) -> bytes:
        at = position % len(self._ring)
        data = self._ring[at : at + size].tobytes()
        return data if len(data) == size else data + self._ring[: size - len(data)]

    def _write(self, position: int, data: bytes) -> None:
        at = position % len(self._ring)
        fits = min(len(data), len(self._ring) - at)
        self._ring[at : at + fits] = data[:fits]
        if fits < len(data):
            self._ring[: len(data) - fits] = data[fits:]
