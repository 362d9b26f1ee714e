"""Where each of a worker's partitions is: ready, processing, then complete or failed."""

import collections
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec

from podyard_proto.hosts import Peer
from podyard_proto.output import Partition, PartitionState, Stage

#: A report lists no more indices than this, so that it fits a message.
_MOST_SAMPLES = 32_768
_MOST_PARTITIONS = 2048


def device_names(devices: Sequence[Any], peers: Sequence[Peer]) -> list[str]:
    """Such as `host-1/0`. A TPU does not number its hosts by rank, but it numbers its devices."""
    names, seen = [], collections.Counter[int]()
    for device in devices:
        host = peers[device.process_index].host
        on_tpu = device.platform == "tpu"
        names.append(f"tpu/{device.id}" if on_tpu else f"{host}/{seen[device.process_index]}")
        seen[device.process_index] += 1
    return names


class PartitionTracker:
    """It knows the step in progress and the one before."""

    def __init__(self, samples: Callable[[int, int], Sequence[int]]) -> None:
        """`samples(step, index)` gives a partition's indices. It is called only for a report."""
        self._samples = samples
        self._lock = threading.Lock()
        self._step = -1
        #: A pipeline's that are on this worker, by index.
        self.stages: dict[int, Stage] = {}
        self._current: dict[tuple[int, int], Partition] = {}
        self._previous: dict[tuple[int, int], Partition] = {}

    def ready(
        self, step: int, index: int, device: str, depends_on: Iterable[int] = (), **more: Any
    ) -> None:
        """Its data has been read. `step` counts from 0."""
        with self._lock:
            if step != self._step:
                self._step, self._previous, self._current = step, self._current, {}
            self._current[step, index] = Partition(
                step + 1, index, "ready", device, (), tuple(depends_on), time.time(), **more
            )

    def processing(self, index: int) -> None:
        self._move(index, "processing", started_at=time.time())

    def complete(self, indices: Iterable[int]) -> None:
        """Those that have failed stay so."""
        now = time.time()
        for index in indices:
            self._move(index, "complete", ended_at=now)

    def failed(self, index: int) -> None:
        self._move(index, "failed", ended_at=time.time())

    def report(self) -> list[Partition]:
        with self._lock:
            known = list((self._previous | self._current).items())[-_MOST_PARTITIONS:]
        most = _MOST_SAMPLES // max(len(known), 1)
        return [
            msgspec.structs.replace(partition, samples=tuple(self._samples(*key)[:most]))
            for key, partition in known
        ]

    def _move(self, index: int, state: PartitionState, **times: float) -> None:
        with self._lock:
            key = self._step, index
            if (before := self._current[key]).state != "failed":
                self._current[key] = msgspec.structs.replace(before, state=state, **times)
