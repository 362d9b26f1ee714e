"""Which of a job's committed checkpoints stay. Executors remove the others from storage."""

from collections.abc import Sequence

from podyard_proto.hosts import Checkpoint
from podyard_proto.job import JobSpec


def retained(committed: Sequence[Checkpoint], spec: JobSpec) -> list[Checkpoint]:
    """The newest `keep` of `committed`, which is in the order of commits, as the result is."""
    return list(committed[-spec.checkpoint.keep :])
