"""What the scheduler makes of workers' progress and checkpoints."""

from podyard_proto import membership
from podyard_proto.hosts import Checkpoint
from podyard_proto.output import Progress
from podyard_proto.scheduler import Allocated
from podyard_shared.shell.core import Report
from support.yard import Yard


def progress(job_id, step, generation=1, time=1000.0):
    return Report(job_id, Progress(job_id, step, 100, time, generation, {"loss": 2.0}, 1, 1, 0.5))


def checkpoint(job_id, path):
    return membership.CheckpointCommitted(job_id, Checkpoint(1, 1, path))


def test_a_job_id_stands_for_its_newest_checkpoint():
    yard = Yard()
    a, bare = yard.submit(), yard.submit()
    assert "no checkpoint yet" in yard.try_submit(checkpoint={"init_from": a}).message
    b = yard.submit(after=[a], checkpoint={"init_from": a})
    c = yard.submit(after=[bare], checkpoint={"resume_from": bare})
    yard.tell(checkpoint(a, "/old"), checkpoint(a, "/new"))
    yard.finish(a)
    yard.finish(bare)
    assert yard.events(Allocated, b)[0].spec.checkpoint.init_from == "/new"
    assert "completed without one" in yard.status(c).reason


def test_progress_is_merged_unless_it_is_stale():
    yard = Yard()
    job = yard.submit()
    yard.tell(progress(job, 20), membership.Warned(job, "disk", "the disk is full"))
    status = yard.status(job)
    assert (status.step, status.steps, status.finish_eta_s) == (20, 100, 40)
    assert status.warnings == ("the disk is full",)
    yard.tell(membership.GenerationEnded(job, 1, "lost", "", yard.now, 21), progress(job, 19))
    assert (yard.status(job).step, yard.status(job).metrics) == (21, {"loss": 2.0})
    yard.tell(progress(job, 22, generation=2))
    assert yard.status(job).step == 22
