import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import podyard
from podyard_executor.worker.exit_reasons import WorkerFault
from podyard_executor.worker.forms.map import result
from podyard_executor.worker.forms.map.row_files import RowFiles
from support.solo import Solo

ROWS = np.random.default_rng(0).normal(size=(53, 3)).astype(np.float32) - 5
DATA = [{"x": x, "i": i} for i, x in enumerate(ROWS)]
AGGREGATE = {name: name for name in ("sum", "average", "max", "min", "gather")}


def everything(state, batch):
    x = batch["x"] * state["scale"]
    odd = batch["i"] % 2
    return dict.fromkeys(AGGREGATE, x) | {
        "big": batch["i"] + 2**30,
        "odd": podyard.Mean(x[:, 0] * odd, odd),
    }


def program(data=DATA, **options):
    usual = {
        "fn": everything,
        "aggregate": AGGREGATE | {"big": "sum", "odd": "average"},
        "init": lambda key, weights: {"scale": weights["half"] * 4},
        "weights": {"half": np.array(0.5, np.float32)},
    }
    return podyard.Map(data=data, batch_size=16, **usual | options)


def check(found, kept):
    x = (2 * ROWS).astype(np.float64)
    for name, reduce in ("sum", np.sum), ("average", np.mean), ("max", np.max), ("min", np.min):
        assert found[name].dtype == np.float64
        np.testing.assert_allclose(found[name], reduce(x[kept], axis=0), rtol=1e-14)
    assert found["big"] == sum(kept) + len(kept) * 2**30
    np.testing.assert_allclose(found["odd"], x[[i for i in kept if i % 2], 0].mean(), rtol=1e-14)
    np.testing.assert_array_equal(found["gather"][kept], x[kept])


class Holes:
    def __init__(self, *bad):
        self.bad = bad

    def __len__(self):
        return len(DATA)

    def __getitem__(self, index):
        if index in self.bad:
            raise OSError("a damaged record")
        return DATA[index]


def test_a_ragged_pass_is_exact_and_the_same_through_lost_steps_and_resizes(tmp_path):
    whole = Solo(program(), tmp_path).run()
    loaded = podyard.load(whole.save())
    assert (loaded["outcome"], len(loaded["failed_samples"])) == ("success", 0)
    assert sorted(loaded) == ["failed_samples", "outcome", "result"]
    check(loaded["result"], list(range(53)))
    assert whole.history[-1]["odd"] == loaded["result"]["odd"]

    disturbed = Solo(program(), tmp_path, devices=3).run(1)
    snapshot = disturbed.state
    disturbed.run(3).recover(4, snapshot).run()
    assert disturbed.bits == whole.bits


def test_an_unfinished_checkpoint_has_no_result(tmp_path):
    path = Solo(program(), tmp_path).run(2).save()
    loaded = podyard.load(path)
    assert loaded["outcome"] == "unfinished" and "result" not in loaded
    assert len(loaded["partial_result"]["gather"]) == 32
    check(loaded["partial_result"], list(range(32)))
    with pytest.raises(ValueError, match="has no 'result'; it has partial_result"):
        podyard.load(path, only="result")


def test_bad_partitions_are_skipped_and_listed(tmp_path, capsys):
    data = Holes(0, 21, 48, 52)
    job = Solo(program(data, tolerate_failures=True, partitions=4), tmp_path, devices=2).run()
    assert job.outcomes == ["partial_success", "partial_success", "success", "failed"]
    with pytest.warns(UserWarning, match="13 of 53 samples were skipped"):
        loaded = podyard.load(job.save())
    skipped = [0, 1, 2, 3, 20, 21, 22, 23, 48, 49, 50, 51, 52]
    assert (loaded["outcome"], loaded["failed_samples"].tolist()) == ("partial_success", skipped)
    check(loaded["result"], [i for i in range(53) if i not in skipped])
    assert np.isnan(loaded["result"]["gather"][skipped]).all()
    assert job.history[-1]["failed_samples"] == 13
    assert "partial" in job.result.warnings["skipped"]
    log = capsys.readouterr().err
    assert "samples 20 to 23: OSError('a damaged record'); while reading sample 21" in log
    assert [p.state for p in job.runner.tracker.report() if p.samples][-2:] == ["failed"] * 2


def test_without_tolerance_a_bad_sample_ends_the_job(tmp_path):
    job = Solo(program(Holes(21)), tmp_path).run(1)
    with pytest.raises(OSError, match="while reading sample 21"):
        job.run()


def test_a_pass_with_nothing_good_fails(tmp_path):
    job = Solo(program(Holes(*range(1, 53)), tolerate_failures=True), tmp_path)
    with pytest.raises(WorkerFault, match="every partition failed"):
        job.run()


def test_large_outputs_go_to_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(result, "SHARD_BYTES", 16 * 6)
    gathering = podyard.Map(
        fn=lambda _, batch: batch.astype(jnp.bfloat16), data=ROWS, batch_size=8, aggregate="gather"
    )
    job = Solo(gathering, tmp_path).run(2)
    snapshot = job.state  # Its buffer is full, and not yet written.
    job.recover(2, snapshot).run()
    assert job.state.arrays[0].shape == (16, 3)
    job.save()
    moved = job.folder.rename(tmp_path / "moved")
    rows, expected = podyard.load(moved)["result"], ROWS.astype(jnp.bfloat16)
    assert isinstance(rows, RowFiles) and (rows.shape, rows.dtype) == (
        expected.shape,
        expected.dtype,
    )
    assert [len(shard) for shard in rows.shards()] == [16, 16, 16, 5]
    for key in (slice(None), -1, 17, slice(10, 50, 3), [52, 0, 16], (slice(14, 18), 2), (3, 1)):
        np.testing.assert_array_equal(rows[key], expected[key])
    np.testing.assert_array_equal(np.asarray(rows), expected)
    np.testing.assert_array_equal(list(rows), expected)

    min(moved.glob("outputs-*/*.npy")).unlink()
    with pytest.raises(ValueError, match="cannot read the gathered rows"):
        np.asarray(rows)


def test_a_sharded_state_gives_the_same_result_through_a_resize(tmp_path):
    sharded = program(
        Holes(21),
        tolerate_failures=True,
        partitions=2,
        init=lambda key: {"scale": jnp.full((4, 3), 0.5)},
        weights=None,
        fn=lambda state, batch: everything({"scale": state["scale"].sum(axis=0)}, batch),
        mesh={"data": -1, "model": 2},
        sharding=lambda shapes, mesh: {"scale": P("model")},
    )
    job = Solo(sharded, tmp_path, devices=4).run(2)
    assert job.runner.arrays[0].addressable_data(0).shape == (2, 3)
    with pytest.warns(UserWarning, match="8 of 53"):
        loaded = podyard.load(job.recover(2).run().save())
    assert loaded["failed_samples"].tolist() == list(range(16, 24))
    check(loaded["result"], [*range(16), *range(24, 53)])


def test_a_step_is_evaluated_on_its_own_mesh_with_a_batch_that_does_not_divide(tmp_path):
    held_out = podyard.Map(
        fn=lambda state, batch: batch["x"][:, 0] * state.sum(), data=DATA, batch_size=7
    )
    step = podyard.Step(
        init=lambda key: jnp.zeros(8),
        step=lambda state, batch, key: (state + 0.125, {}),
        data=DATA,
        batch_size=8,
        sharding=lambda shapes, mesh: P("data"),
        evaluate={"val": held_out},
        eval_every=2,
    )
    mean = ROWS[:, 0].astype(np.float64).mean()
    expected = [{}, {"val": pytest.approx(2 * mean)}, {"val": pytest.approx(3 * mean)}]
    assert Solo(step, tmp_path, steps=3, devices=4).run().history == expected


def test_the_function_is_traced_only_once(tmp_path):
    traces = []
    Solo(program(fn=lambda *given: traces.append(1) or everything(*given)), tmp_path).run()
    assert len(traces) == 1
