"""What a job says when its data is not that of the state it goes on from."""

import dataclasses

import msgspec
import numpy as np
import pytest

import podyard
from podyard_executor.worker.checkpoints.writing import write_checkpoint
from podyard_executor.worker.data import order_recipe
from podyard_proto.hosts import Source
from podyard_proto.job import Checkpointing
from support.solo import Solo, plan_of

ROWS = np.linspace(0, 1, 32, dtype=np.float32)


@pytest.mark.parametrize(
    ("seed", "changes", "said"),
    [
        (0, {}, ""),
        (1, {}, "seed was 0 and is 1"),
        (0, {"shuffle": True}, "shuffle was False and is True"),
        (0, {"data": ROWS[:30]}, "the data's length was 32 and is 30"),
        (0, {"data": ROWS[::-1]}, "the same indices give other samples"),
    ],
)
def test_each_change_of_order_is_named(small_train, seed, changes, said):
    before = plan_of(small_train()).manifest.recipe
    now = plan_of(dataclasses.replace(small_train(), **changes), seed).manifest.recipe
    assert order_recipe.changes(before, now) == said


def test_a_change_stays_in_the_status_and_an_older_checkpoint_has_none(small_train, tmp_path):
    first = Solo(small_train(), tmp_path, steps=4).run(2)
    path, changed = str(first.save()), small_train(ROWS[:30])
    resumed = Solo(changed, tmp_path, steps=4, checkpoint=Checkpointing(resume_from=path))
    assert "length was 32 and is 30" in resumed.run().report.warnings["order"]
    recovered = Solo(changed, tmp_path, steps=4).launch(source=Source(2, checkpoint=path))
    assert "length was 32 and is 30" in recovered.report.warnings["order"]

    recipe = {"partitions": 2, "batch_size": 4}
    manifest = msgspec.structs.replace(first.state.manifest, recipe=recipe)
    path = str(tmp_path / "older")
    write_checkpoint(path, dataclasses.replace(first.state, manifest=manifest))
    resumed = Solo(changed, tmp_path, steps=4, checkpoint=Checkpointing(resume_from=path))
    assert (resumed.state.step, resumed.report.warnings) == (2, {})
    assert resumed.launch(source=Source(2, checkpoint=path)).bits == first.bits


def test_a_map_passes_over_columns_and_its_status_tells_of_rounding(tmp_path):
    data = {"n": np.arange(10), "time": np.arange(10) + 1.7e9}
    program = podyard.Map(fn=lambda _, batch: batch["n"], data=data, batch_size=4, aggregate="sum")
    report = Solo(program, tmp_path).run().report
    assert (report.step, report.metrics["result"]) == (3, 45)
    assert "['time'] holds 1700000001.0" in report.warnings["data/rounding"]
