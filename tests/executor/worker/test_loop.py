"""The real worker loop: its votes, the snapshots that it leaves, and what it reports."""

import numpy as np
import pytest

from podyard_executor.common.protocol import Stop, Unpin, WorkerProgress
from podyard_executor.worker.snapshots.formats import read_pinned
from podyard_proto.hosts import Source
from podyard_proto.job import Checkpointing
from support.solo import PEER, Solo


def newest_snapshot(job):
    newest = max(range(len(job.slots)), key=lambda index: job.slots[index].step)
    state = read_pinned(job.context, newest, None)
    return state.step, [array.tobytes() for array in state.arrays]


def add_a_peers_ballot(job, at_step, **motions):
    """As if another worker had voted for these motions in one step."""
    exchange = job.runner.exchange

    def with_the_peers(step, ballot):
        ballots = exchange(step, ballot)
        theirs = type(ballot)(*[False] * len(ballot))._replace(**motions)
        return np.vstack([ballots, theirs]) if step + 1 == at_step else ballots

    job.runner.exchange = with_the_peers


def test_a_finished_job_asks_for_a_checkpoint_of_its_last_step(small_train, tmp_path):
    job = Solo(small_train(), tmp_path, steps=5, checkpoint=Checkpointing(every_steps=2))
    assert job.loop.run().kind == "finished"
    assert job.checkpoints == [2, 4, 5]
    assert newest_snapshot(job) == (5, job.bits)


def test_an_order_to_stop_ends_the_generation_after_one_more_step(small_train, tmp_path):
    job = Solo(small_train(), tmp_path, steps=8).run(2)
    job.orders.obey(Stop())
    assert job.loop.run().kind == "stopped"
    assert (newest_snapshot(job), job.checkpoints) == ((3, job.bits), [])


def test_one_peers_vote_is_enough_to_checkpoint_or_to_stop(small_train, tmp_path):
    job = Solo(small_train(), tmp_path, steps=8)
    add_a_peers_ballot(job, 2, checkpoint=True)
    add_a_peers_ballot(job, 4, stop=True)
    assert job.loop.run().kind == "stopped"
    assert (job.state.step, job.checkpoints) == (4, [2])


def test_a_busy_peer_vetoes_a_snapshot_but_not_a_checkpoint(small_train, tmp_path):
    job = Solo(small_train(), tmp_path, steps=8)
    job.snapshotter._next_at = 0  # The snapshot of the first state is paid for.
    add_a_peers_ballot(job, 1, busy=True)
    add_a_peers_ballot(job, 3, busy=True, checkpoint=True)
    assert [newest_snapshot(job.run(step))[0] for step in (1, 2, 3)] == [0, 2, 3]


def test_an_overdue_checkpoint_waits_only_for_the_one_being_written(small_train, tmp_path):
    job = Solo(small_train(), tmp_path, steps=8, checkpoint=Checkpointing(every=1e-9))
    job.storage_is_stuck = True
    assert job.run(1).run(3).checkpoints == [1]
    job.orders.obey(Unpin([slot.step for slot in job.slots].index(1)))
    assert job.run(4).checkpoints == [1, 4]


def test_the_time_to_a_checkpoint_carries_over_between_generations(small_train, tmp_path):
    job = Solo(small_train(), tmp_path, steps=8, checkpoint=Checkpointing(every=1000))
    assert job.run(2).checkpoints == []
    job.snapshotter.ensure(job.loop.state)
    assert job.launch(source=Source(2, (PEER,)), checkpoint_age_s=1000).run(5).checkpoints == [3]


def test_a_job_that_diverges_leaves_a_snapshot_of_its_last_good_step(small_train, tmp_path):
    rows = np.linspace(0, 1, 32, dtype=np.float32)
    rows[13] = np.nan
    job = Solo(small_train(rows), tmp_path, steps=8)
    exit = job.loop.run()
    assert (exit.kind, exit.detail) == ("diverged", "the loss (nan) of step 4 is non-finite")
    assert newest_snapshot(job) == (3, Solo(small_train(rows), tmp_path, steps=8).run(3).bits)
    assert len(job.history) == 3


def test_progress_tells_of_every_step_once_and_of_the_first_at_once(small_train, tmp_path):
    job = Solo(small_train(), tmp_path, steps=8, devices=2).run(3)
    (first,) = job.inbox.of(WorkerProgress)
    assert (first.step, [row.step for row in first.rows]) == (1, [1])
    report = job.report
    assert (report.step, report.steps_taken, report.steps) == (3, 3, 8)
    assert (report.partitions, report.batch_size) == (2, 4)
    assert [(row.step, row.generation) for row in report.rows] == [(2, 1), (3, 1)]
    assert report.metrics == report.rows[-1].metrics and report.metrics["loss"] > 0
    assert report.partitions_by_device == {"solo/0": 3, "solo/1": 3}
    assert report.step_s > 0 and report.step_flops > 0
    assert job.report.rows == []

    report = job.recover(1).run(4).report
    assert (report.step, report.steps_taken) == (4, 1)
    assert report.partitions_by_device == {"solo/0": 2}


def test_the_users_error_is_not_taken_for_an_end_with_a_good_state(small_train, tmp_path):
    class Rows:
        def __len__(self):
            return 32

        def __getitem__(self, index):
            return np.float32(1 / (index - 9))

    job = Solo(small_train(Rows()), tmp_path, steps=8)
    with pytest.raises(ZeroDivisionError):
        job.loop.run()
    assert job.report.step == 2
