"""What a gang must agree on about a stream: where it stands, and where it ends."""

import itertools
from collections.abc import Sequence
from typing import TypeVar

import msgspec

from podyard_executor.worker.data.streams.batches import StreamBatches
from podyard_executor.worker.devices.gang import Gang
from podyard_proto.parsing import InvalidInput

T = TypeVar("T")


class SharedStream:
    """A stream as the whole gang reads it. All workers must make the same calls, in one order.

    No step may be launched that some shard cannot fill, and a step's votes are read only once later
    steps are in flight. So in each step a worker votes on whether it lacks the batch `notice` steps
    later, and the first such vote ends the job there. No step waits for a word with the others.
    """

    def __init__(self, batches: StreamBatches, gang: Gang, notice: int) -> None:
        self._batches, self._gang, self.notice = batches, gang, notice
        self._rounds = itertools.count()
        #: The shards whose positions this worker gives. Several workers may read one.
        self._answers_for: set[int] | None = None
        #: The positions that were last agreed on, and after how many steps.
        self._agreed: tuple[int, tuple[bytes, ...]] = 0, ()

    def seek(self, step: int, positions: Sequence[bytes]) -> None:
        """Go on after `step` steps. This comes before the runner starts to load."""
        self._batches.seek(step, positions)
        self._agreed = step, tuple(positions)

    def early_end(self, restored: int, final_step: int) -> int:
        """The final step, brought forward if the stream ends too soon for any vote to say so."""
        own = self._batches.first_missing(min(restored + self.notice, final_step) - 1)
        ends = self._gather(own, tuple[int, int] | None)
        step, shard = min(filter(None, ends), default=(final_step, 0))
        if step == 0:
            raise InvalidInput(
                f"shard {shard} of the stream's {self._batches.shards} has too few samples for "
                "even one batch; does the data have fewer files than the stream has shards?"
            )
        return step

    def runs_dry(self, step: int, final_step: int) -> bool:
        """This worker's vote in a step. It involves no other worker."""
        later = step + self.notice
        return later < final_step and self._batches.first_missing(later) is not None

    def positions(self, finished: int) -> tuple[bytes, ...]:
        """Every shard's position after that many steps."""
        if finished != self._agreed[0]:
            own = self._batches.positions(finished)
            if self._answers_for is None:
                earlier = self._gather(list(own), list[int])[: self._gang.rank]
                self._answers_for = own.keys() - itertools.chain(*earlier)
            parts = self._gather({s: own[s] for s in self._answers_for}, dict[int, bytes])
            merged = {shard: position for part in parts for shard, position in part.items()}
            self._agreed = finished, tuple(merged[s] for s in range(self._batches.shards))
        return self._agreed[1]

    def _gather(self, own: T, kind: object) -> list[T]:
        """Each worker's value, by rank."""
        gang = self._gang
        if gang.size == 1:
            return [own]
        # Two folders take turns, so a fast worker never overwrites what a slow one has yet to read.
        folder = f"stream-{next(self._rounds) % 2}"
        gang.set_key(f"{folder}/{gang.rank}", msgspec.json.encode((gang.rank, own)).decode())
        gang.barrier(folder)
        decode = msgspec.json.Decoder(tuple[int, kind]).decode  # type: ignore[valid-type]
        by_rank = dict(map(decode, gang.values_under(folder)))
        return [by_rank[rank] for rank in range(gang.size)]
