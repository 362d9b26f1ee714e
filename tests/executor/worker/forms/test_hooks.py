"""Hooks, `keep_best` and `epochs` in the real loop."""

import dataclasses

import jax
import numpy as np
import pytest

import podyard
from podyard_executor.worker.forms.program_import import fit_to_job
from podyard_proto.job import Checkpointing, JobSpec, KeepBest
from support.solo import Solo, plan_of


def evaluated(program, **changes):
    """The weights rise steadily from 1, so "val/gap" falls at first and then grows."""
    gap = podyard.Map(
        fn=lambda params, x: {"gap": x + abs(params["w"][0] - 1.06)}, data=np.zeros(4), batch_size=4
    )
    return dataclasses.replace(program, evaluate={"val": gap}, **changes)


def test_hooks_get_each_row_once_through_a_recovery_and_the_state_of_their_step(
    small_train, tmp_path
):
    runs, states = [], []
    hook = podyard.Every(3, lambda run: (runs.append(run), states.append(run.state())))
    job = Solo(dataclasses.replace(small_train(), hooks=[hook]), tmp_path, steps=8)
    at_3 = job.run(3).state.arrays[0]
    assert job.run(5).recover(2).loop.run().kind == "finished"
    assert [(run.step, run.is_last) for run in runs] == [(3, False), (6, False), (8, True)]
    assert [row["metrics"] for run in runs for row in run.history] == job.history
    assert (runs[0].job_id, runs[0].metrics) == ("j-solo", job.history[2])
    assert type(states[0]["params"]["w"]) is np.ndarray
    assert (list(states[0]), states[0]["params"]["w"].tolist()) == (
        ["params", "opt_state"],
        [*at_3],
    )
    with pytest.raises(RuntimeError, match="after its hook returned"):
        runs[0].state()


def test_a_stop_makes_its_step_the_last_for_good_but_not_for_a_later_job(small_train, tmp_path):
    others = []
    hooks = [podyard.Every(3, lambda run: run.stop()), podyard.Every(100, others.append)]
    job = Solo(evaluated(small_train(), hooks=hooks), tmp_path, steps=8)
    assert (job.loop.run().kind, job.checkpoints) == ("finished", [3])
    ((run,), last) = others, job.history[-1]
    assert (run.step, run.is_last, len(run.history)) == (3, True, 3)
    assert run.metrics == run.history[-1]["metrics"] == last and "val/gap" in last
    assert (job.recover(1).loop.run().kind, job.state.step) == ("finished", 3)

    origin = Checkpointing(resume_from=str(job.save()))
    later = Solo(evaluated(small_train(), hooks=hooks), tmp_path, steps=8, checkpoint=origin)
    later.loop.run()
    assert [row["step"] for row in others[-1].history] == [4, 5, 6]


def test_a_hook_sees_all_the_stages_of_a_pipeline(staged, tmp_path):
    states = []
    hook = podyard.Every(2, lambda run: states.append(run.state("params")))
    program = dataclasses.replace(staged.program(), hooks=[hook])
    job = Solo(program, tmp_path, steps=2, devices=2).run()
    stored = podyard.load(job.save(), only="params")
    assert jax.tree.all(jax.tree.map(np.array_equal, states, [stored]))


def test_each_better_evaluation_is_checkpointed_and_a_steps_own_metric_is_only_scored(
    small_train, tmp_path
):
    def run(metric, **schedule):
        saving = Checkpointing(keep_best=KeepBest(metric), **schedule)
        job = Solo(evaluated(small_train(), eval_every=1), tmp_path, steps=6, checkpoint=saving)
        job.loop.run()
        assert job.loop.state.manifest.bookmark.score == job.history[-1][metric]
        return job.checkpoints, [row[metric] for row in job.history]

    checkpoints, gaps = run("val/gap")
    best = 1 + int(np.argmin(gaps))
    assert 1 < best < 5 and checkpoints == [*range(1, best + 1), 6]
    assert run("loss", every_steps=4)[0] == [4, 6]


def test_keep_best_needs_a_metric_that_the_program_has(small_train):
    spec = JobSpec(program="a:b", checkpoint=Checkpointing(keep_best=KeepBest("val/gaps")))
    with pytest.raises(podyard.InvalidInput, match=r"no metric 'val/gaps'.*val/gap"):
        fit_to_job(plan_of(evaluated(small_train())), spec)


def test_epochs_are_rounded_up_to_whole_steps(small_train):
    for epochs, steps in (2, 20), (0.7, 7), (0.11, 2):
        plan = plan_of(small_train(np.ones(40, np.float32)))
        fit_to_job(plan, JobSpec(program="a:b", epochs=epochs))
        assert plan.steps == steps


def test_mistakes_in_hooks_are_named_where_they_are_written(small_train):
    with pytest.raises(podyard.InvalidInput, match="n must be a whole number"):
        podyard.Every(0, print)
    with pytest.raises(podyard.InvalidInput, match="hooks must be a list"):
        dataclasses.replace(small_train(), hooks=[print])
