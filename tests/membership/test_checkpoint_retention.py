import pytest

from podyard_membership.checkpoint_retention import best_path, retained
from podyard_proto.hosts import Checkpoint
from podyard_proto.job import Checkpointing, JobSpec, KeepBest


@pytest.mark.parametrize(
    ("rule", "kept", "best"),
    [
        (None, [5, 6], None),
        (KeepBest("loss"), [1, 5, 6], "1"),  # Step 4 only equals it.
        (KeepBest("loss", "max"), [5, 6], "5"),
    ],
)
def test_the_best_checkpoint_stays_besides_the_newest(rule, kept, best):
    spec = JobSpec(program="a:b", checkpoint=Checkpointing(keep=2, keep_best=rule))
    committed = []
    for step, score in enumerate([2.0, 0.0, None, 3.0, 0.0, 4.0, None]):
        committed = retained([*committed, Checkpoint(step, 1, str(step), score)], spec)
    assert ([checkpoint.step for checkpoint in committed], best_path(committed, spec)) == (
        kept,
        best,
    )
