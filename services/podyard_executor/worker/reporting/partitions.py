"""Where each of a worker's partitions is: ready, processing, then complete or failed."""

import collections
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import msgspec

from podyard_proto.hosts import Peer
from podyard_proto.output import Partition, PartitionState, Stage

#: A report lists no more samples and partitions than this, so that it fits a message.
_MOST_SAMPLES = 32_768
_MOST_PARTITIONS = 2048


def device_names(devices: Sequence[jax.Device], peers: Sequence[Peer]) -> list[str]:
    """The name of each device in reports, such as `host-1/0`.

    A TPU's process index is not a rank, so its host is not known. It is named by its id: `tpu/5`.
    """
    names, seen = [], collections.Counter[int]()
    for device in devices:
        host = peers[device.process_index].host
        on_tpu = device.platform == "tpu"
        names.append(f"tpu/{device.id}" if on_tpu else f"{host}/{seen[device.process_index]}")
        seen[device.process_index] += 1
    return names


class _Key(NamedTuple):
    step: int
    partition: int


class PartitionTracker:
    """The states of this worker's partitions, in the step in progress and the one before.

    A runner records each change, and the thread that sends progress reports reads them.
    """

    def __init__(self, samples: Callable[[int, int], Sequence[int]]) -> None:
        """`samples(step, index)` gives a partition's samples. It is called only for a report."""
        self._samples = samples
        self._lock = threading.Lock()
        self._step = -1
        #: The stages of a `Pipeline` that are on this worker, by index.
        self.stages: dict[int, Stage] = {}
        self._current: dict[_Key, Partition] = {}
        self._previous: dict[_Key, Partition] = {}

    def ready(
        self,
        step: int,
        index: int,
        device: str,
        depends_on: Iterable[int] = (),
        *,
        stage: int | None = None,
        backward: bool = False,
    ) -> None:
        """Record that a partition's data has been read.

        `step` counts from 0 here, and from 1 in reports. Only a `Pipeline` has stages.
        """
        with self._lock:
            if step != self._step:
                self._step, self._previous, self._current = step, self._current, {}
            self._current[_Key(step, index)] = Partition(
                step + 1,
                index,
                "ready",
                device,
                (),
                tuple(depends_on),
                time.time(),
                stage=stage,
                backward=backward,
            )

    def processing(self, index: int) -> None:
        self._move(index, "processing", started_at=time.time())

    def complete(self, indices: Iterable[int], step: int | None = None) -> None:
        """Mark partitions of a step, by default the newest, complete, unless they have failed."""
        now = time.time()
        for index in indices:
            self._move(index, "complete", step, ended_at=now)

    def failed(self, index: int, step: int | None = None) -> None:
        self._move(index, "failed", step, ended_at=time.time())

    def report(self) -> list[Partition]:
        with self._lock:
            known = list((self._previous | self._current).items())[-_MOST_PARTITIONS:]
        most = _MOST_SAMPLES // max(len(known), 1)
        return [
            msgspec.structs.replace(partition, samples=tuple(self._samples(*key)[:most]))
            for key, partition in known
        ]

    def _move(
        self, index: int, state: PartitionState, step: int | None = None, **times: float
    ) -> None:
        with self._lock:
            key = _Key(self._step if step is None else step, index)
            known = self._current if key.step == self._step else self._previous
            if (before := known.get(key)) and before.state != "failed":
                known[key] = msgspec.structs.replace(before, state=state, **times)
