"""The check for silent corruption: two hosts compute one partition, and a third breaks a tie."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import xxhash

from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.devices.reduction import Buckets
from podyard_executor.worker.exit_reasons import WorkerFault
from podyard_executor.worker.state.arrays import raw_bytes


class _Answer(NamedTuple):
    """What one host computed for the sampled partition."""

    host: str
    digest: str


class CorruptionCheck:
    """Every so many steps, has a second host compute a partition again, and compares the bits."""

    def __init__(
        self,
        gang: Gang,
        runs: Sequence[range],
        every: int | None,
        compute: Callable[[int, int], Buckets],
    ) -> None:
        """`compute(step, partition)` computes a partition on this worker, whoever owns it."""
        self._gang, self._compute = gang, compute
        self._every = every if gang.size > 1 else None
        self.assign(runs)
        self._own_digest = ""
        self._published_keys: list[str] = []

    def assign(self, runs: Sequence[range]) -> None:
        """Note which partitions each of the gang's devices computes."""
        pairs = zip(self._gang.devices, runs, strict=True)
        #: The process that computes each partition.
        self._owners = [device.process_index for device, run in pairs for _ in run]

    def observe(self, step: int, partition: int, result: Buckets) -> None:
        """Note the sampled partition's result, as it really goes into the sum."""
        if partition == self._sampled(step):
            self._own_digest = _digest(result)

    def compare(self, step: int, wait_for_earlier_steps: Callable[[], None]) -> None:
        """Every worker calls this before the update, and all reach the same verdict."""
        if (partition := self._sampled(step)) is None:
            return
        wait_for_earlier_steps()
        # Everybody has passed a reduction since the last check, so nobody still needs its keys.
        while self._published_keys:
            self._gang.delete_key(self._published_keys.pop())
        first, second = self._answer(step, partition, 0), self._answer(step, partition, 1)
        if first.digest == second.digest:
            return
        third = self._answer(step, partition, 2)
        what = f"{first.host} and {second.host} computed different bits in step {step + 1}"
        # With two workers the third run is the first host's again, and can only accuse that host.
        if third.digest == second.digest:
            bad = first.host
        elif third.digest == first.digest and third.host != first.host:
            bad = second.host
        else:
            raise WorkerFault(
                "fatal",
                f"{what}, and a third run on {third.host} did not show which is wrong; "
                "that takes three workers and a deterministic program",
            )
        raise WorkerFault(
            "corrupt", f"{what}; a third run on {third.host} shows {bad} to be wrong", (bad,)
        )

    def _sampled(self, step: int) -> int | None:
        """The partition that is checked in a step, if one is. All workers choose the same."""
        if self._every is None or (step + 1) % self._every:
            return None
        return xxhash.xxh3_64_intdigest(b"%d" % step) % len(self._owners)

    def _answer(self, step: int, partition: int, attempt: int) -> _Answer:
        """Attempt 0 is the owner's. Each later attempt is made by the next process."""
        gang, key = self._gang, f"audit/{step}/{attempt}"
        if (self._owners[partition] + attempt) % gang.size == jax.process_index():
            digest = _digest(self._compute(step, partition)) if attempt else self._own_digest
            gang.set_key(key, f"{gang.peers[gang.rank].host} {digest}")
            self._published_keys.append(key)
        host, digest = gang.wait_for_key(key).split()
        return _Answer(host, digest)


def _digest(result: Buckets) -> str:
    digest = xxhash.xxh3_128()
    for bucket in result:
        digest.update(raw_bytes(bucket))
    return digest.hexdigest()
