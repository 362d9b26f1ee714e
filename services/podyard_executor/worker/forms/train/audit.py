"""The check for silent corruption: two hosts compute one partition, and a third breaks a tie."""

from collections.abc import Callable, Sequence

import jax
import xxhash

from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.devices.reduction import Buckets
from podyard_executor.worker.faults import Fault
from podyard_executor.worker.state.arrays import raw_bytes


class Audit:
    def __init__(
        self,
        gang: Gang,
        runs: Sequence[range],
        every: int | None,
        compute: Callable[[int, int], Buckets],
    ) -> None:
        self._gang, self._compute = gang, compute
        self._every = every if gang.size > 1 else None
        self.deal(runs)
        self._witnessed = ""
        self._told: list[str] = []

    def deal(self, runs: Sequence[range]) -> None:
        pairs = zip(self._gang.devices, runs, strict=True)
        #: The process that computes each partition.
        self._owners = [device.process_index for device, run in pairs for _ in run]

    def witness(self, step: int, partition: int, result: Buckets) -> None:
        """Note the bits that really go into the sum."""
        if partition == self._sampled(step):
            self._witnessed = _digest(result)

    def compare(self, step: int) -> None:
        """Every worker calls this before the update, and all reach the same verdict."""
        if (partition := self._sampled(step)) is None:
            return
        # Everybody has passed a reduction since the last audit, so nobody still needs its keys.
        while self._told:
            self._gang.forget(self._told.pop())
        first, second = self._opinion(step, partition, 0), self._opinion(step, partition, 1)
        if first[1] == second[1]:
            return
        third = self._opinion(step, partition, 2)
        what = f"{first[0]} and {second[0]} computed different bits in step {step + 1}"
        # With two workers the third run is the first host's again, and can only accuse that host.
        if third[1] == second[1]:
            bad = first[0]
        elif third[1] == first[1] and third[0] != first[0]:
            bad = second[0]
        else:
            raise Fault(
                "fatal",
                f"{what}, and a third run on {third[0]} did not show which is wrong; "
                "that takes three workers and a deterministic program",
            )
        raise Fault("corrupt", f"{what}; a third run on {third[0]} shows {bad} to be wrong", (bad,))

    def _sampled(self, step: int) -> int | None:
        if self._every is None or (step + 1) % self._every:
            return None
        return xxhash.xxh3_64_intdigest(b"%d" % step) % len(self._owners)

    def _opinion(self, step: int, partition: int, run: int) -> tuple[str, str]:
        """The host and the digest of one run."""
        gang, key = self._gang, f"audit/{step}/{run}"
        if (self._owners[partition] + run) % gang.size == jax.process_index():
            digest = _digest(self._compute(step, partition)) if run else self._witnessed
            gang.tell(key, f"{gang.peers[gang.rank].host} {digest}")
            self._told.append(key)
        host, digest = gang.hear(key).split()
        return host, digest


def _digest(result: Buckets) -> str:
    digest = xxhash.xxh3_128()
    for bucket in result:
        digest.update(raw_bytes(bucket))
    return digest.hexdigest()
