"""Which of a job's committed checkpoints stay. Executors remove the others from storage."""

from collections.abc import Sequence

from podyard_proto.hosts import Checkpoint
from podyard_proto.job import JobSpec


def retained(committed: Sequence[Checkpoint], spec: JobSpec) -> list[Checkpoint]:
    """The newest `keep` and the best. `committed` is in the order of commits, as the result is."""
    older, newest = committed[: -spec.checkpoint.keep], committed[-spec.checkpoint.keep :]
    best = best_path(committed, spec)
    return [*(checkpoint for checkpoint in older if checkpoint.path == best), *newest]


def best_path(committed: Sequence[Checkpoint], spec: JobSpec) -> str | None:
    """The checkpoint that `keep_best` keeps. Of equals it is the earliest."""
    rule, path, best = spec.checkpoint.keep_best, None, None
    for checkpoint in committed:
        score = checkpoint.score
        if rule and score is not None and (best is None or rule.prefers(score, best)):
            path, best = checkpoint.path, score
    return path
