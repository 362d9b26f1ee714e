"""The real worker loop: its votes, the snapshots that it leaves, and what it reports."""

import dataclasses
import threading

import jax.numpy as jnp
import numpy as np
import pytest

import podyard
from podyard_executor.common.protocol import Stop, Unpin, WorkerProgress
from podyard_executor.worker import loop
from podyard_executor.worker.forms.base import VOTES, Ballot, StepResult
from podyard_executor.worker.reporting.stopwatch import stopwatch
from podyard_executor.worker.snapshots.formats import read_pinned
from podyard_membership.jobs.worker_health import find_slow
from podyard_proto.hosts import Source, WorkerReport
from podyard_proto.job import Checkpointing
from support.solo import PEER, Solo


@pytest.fixture(autouse=True)
def no_step_is_short(monkeypatch):
    """Otherwise the clock would decide which steps have a vote."""
    monkeypatch.setattr(loop, "_SHORT_STEP_S", 0)


@pytest.fixture
def short_steps(monkeypatch):
    monkeypatch.setattr(loop, "_SHORT_STEP_S", 1000)


def newest_snapshot(job):
    newest = max(range(len(job.slots)), key=lambda index: job.slots[index].step)
    state = read_pinned(job.context, newest, None)
    return state.step, [array.tobytes() for array in state.arrays]


def add_a_peers_ballot(job, at_step, **motions):
    """As if another worker had voted for these motions in one step."""
    finish = job.runner.finish

    def with_the_peers(step):
        result = finish(step)
        theirs = Ballot(*[False] * VOTES)._replace(**motions)
        votes_now = step + 1 == at_step and len(result.ballots)
        ballots = np.vstack([result.ballots, theirs]) if votes_now else result.ballots
        return dataclasses.replace(result, ballots=ballots)

    job.runner.finish = with_the_peers


def without_snapshots(job):
    """As if a peer always vetoed them. They fall due by the clock, and the loop settles at each."""
    for step in range(job.steps):
        add_a_peers_ballot(job, step + 1, busy=True)
    return job


def counting(data=None, **options):
    """A `Step` whose state is the number of steps that it has taken."""
    return podyard.Step(
        init=lambda key: jnp.zeros(()),
        step=lambda count, batch, key: (count + 1, {"loss": batch.sum()}),
        mesh={"data": -1},
        data=np.ones(32, np.float32) if data is None else data,
        batch_size=4,
        shuffle=False,
        **options,
    )


def test_votes_act_on_the_step_after_their_own(tmp_path):
    job = without_snapshots(Solo(counting(), tmp_path, steps=8))
    add_a_peers_ballot(job, 2, checkpoint=True)
    add_a_peers_ballot(job, 5, stop=True)
    assert job.loop.run().kind == "stopped"
    assert (job.checkpoints, job.state.arrays, max(s.step for s in job.slots)) == ([3], [6], 6)


def test_the_loop_settles_only_at_its_first_step_and_where_it_needs_the_state(tmp_path):
    seen = podyard.Map(fn=lambda count, x: {"count": count + x}, data=np.zeros(4), batch_size=4)
    program = counting(evaluate={"val": seen}, eval_every=6)
    job = Solo(program, tmp_path, steps=8, checkpoint=Checkpointing(every_steps=4))
    without_snapshots(job)
    finished = []
    for _ in range(8):
        job.loop.take_step()
        finished.append(job.loop.finished)
    assert finished == [1, 1, 2, 4, 4, 6, 6, 8]
    assert [row.get("val/count") for row in job.history] == [None] * 5 + [6, None, 8]


def test_long_steps_do_not_run_ahead_of_a_stop(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_SLOW_STEP_S", 0)
    job = without_snapshots(Solo(counting(), tmp_path, steps=8))
    add_a_peers_ballot(job, 5, stop=True)
    assert (job.loop.run().kind, job.state.step) == ("stopped", 5)


def test_short_steps_vote_once_in_a_stride_and_run_as_far_ahead(tmp_path, short_steps):
    job = without_snapshots(Solo(counting(), tmp_path, steps=99))
    while job.loop.launched < 30:
        job.loop.take_step()
    assert job.loop.finished == 14
    job.orders.obey(Stop())
    # The next vote is in step 33, and is read 16 steps later.
    assert job.loop.run().kind == "stopped"
    assert (job.state.arrays, len(job.history)) == ([49], 49)


def test_one_peer_with_longer_steps_brings_back_a_vote_in_each(tmp_path, short_steps):
    job = without_snapshots(Solo(counting(), tmp_path, steps=99))
    for step in range(17, 99):
        add_a_peers_ballot(job, step, every_step=True)
    add_a_peers_ballot(job, 40, stop=True)
    assert (job.loop.run().kind, job.state.step) == ("stopped", 41)


def test_a_vote_that_was_read_early_counts_when_it_does_for_the_others(tmp_path, short_steps):
    job = without_snapshots(Solo(counting(), tmp_path, steps=99))
    add_a_peers_ballot(job, 17, stop=True)
    while job.loop.launched < 20:
        job.loop.take_step()
    job.loop._finish(leave=0)  # As while it waits for data.
    assert (job.loop.run().kind, job.state.step) == ("stopped", 33)


def test_short_steps_that_diverge_far_ahead_keep_the_last_good_state(tmp_path, short_steps):
    rows = np.ones(400, np.float32)
    rows[4 * 25] = np.nan
    job = without_snapshots(Solo(counting(rows), tmp_path, steps=99))
    assert job.loop.run().detail == "the loss (nan) of step 26 is non-finite"
    assert (job.state.arrays, len(job.history)) == ([25], 25)


def test_a_stuck_loader_hides_no_finished_step_and_moves_no_vote(tmp_path):
    reported = threading.Event()

    class Rows:
        def __len__(self):
            return 32

        def __getitem__(self, index):
            is_read_ahead = threading.current_thread().name == "prefetch"
            assert index != 13 or not is_read_ahead or reported.wait(30)
            return np.float32(1)

    job = without_snapshots(Solo(counting(Rows()), tmp_path, steps=8))
    add_a_peers_ballot(job, 3, stop=True)
    stepped = job.progress.stepped
    job.progress.stepped = lambda report: (stepped(report), job.loop.finished < 3 or reported.set())
    assert (job.loop.run().kind, job.state.step) == ("stopped", 4)


def test_a_finished_job_asks_for_a_checkpoint_of_its_last_step(small_train, tmp_path):
    job = Solo(small_train(), tmp_path, steps=5, checkpoint=Checkpointing(every_steps=2))
    assert job.loop.run().kind == "finished"
    assert job.checkpoints == [2, 4, 5]
    assert newest_snapshot(job) == (5, job.bits)


def test_an_order_to_stop_travels_with_one_step_and_is_read_during_the_next(small_train, tmp_path):
    job = Solo(small_train(), tmp_path, steps=8).run(2)
    job.orders.obey(Stop())
    assert job.loop.run().kind == "stopped"
    assert (newest_snapshot(job), job.checkpoints) == ((4, job.bits), [])


def test_one_peers_vote_is_enough_to_checkpoint_or_to_stop(small_train, tmp_path):
    job = Solo(small_train(), tmp_path, steps=8)
    add_a_peers_ballot(job, 2, checkpoint=True)
    add_a_peers_ballot(job, 4, stop=True)
    assert job.loop.run().kind == "stopped"
    assert (job.state.step, job.checkpoints) == (5, [3])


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


def test_a_stop_does_not_wait_behind_a_slow_checkpoint(small_train, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(loop, "_STOP_PATIENCE_S", 0.01)
    job = Solo(small_train(), tmp_path, steps=20, checkpoint=Checkpointing(every_steps=2))
    job.storage_is_stuck = True
    job.run(3).orders.obey(Stop())
    assert job.loop.run().kind == "stopped"
    assert (job.checkpoints, newest_snapshot(job)[0]) == ([2], 4)
    assert "skipped the checkpoint of step 4" in capsys.readouterr().err


@pytest.mark.parametrize(("step_s", "is_slow"), [(0.1, True), (1.0, False)])
def test_slow_reading_makes_a_straggler_only_if_it_sets_the_pace(step_s, is_slow):
    def report(reading_s):
        own = StepResult({}, np.empty(0), reading_s=reading_s).own_time(step_s)
        return WorkerReport(1, steps_taken=100, step_s=step_s, partition_s=own)

    assert not find_slow({"a": report(0.095), "b": report(0.1), "c": report(0.095)})
    slow = find_slow({"a": report(0.01), "b": report(0.1), "c": report(0.01)})
    assert [suspicion.hosts for suspicion in slow] == [("b",)] * is_slow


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


def test_a_wait_for_peers_that_are_still_starting_is_no_productive_time(small_train, tmp_path):
    job, counted_as_startup = Solo(small_train(), tmp_path, steps=8), {}
    job.loop._gang.barrier = lambda name: counted_as_startup.update(
        {name: stopwatch.time_in("startup") > 0}
    )
    job.run(2)
    assert counted_as_startup == {"first-step": True}
    assert stopwatch.time_in("startup") == 0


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
