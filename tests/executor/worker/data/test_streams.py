"""Streams: where they resume, where they end, and which are refused."""

import functools
import itertools
import json
import threading

import numpy as np
import pytest

import podyard
from podyard_executor.worker.data.streams.batches import batches_of
from podyard_executor.worker.forms.program_import import fit_to_job
from podyard_proto.job import Checkpointing, JobSpec
from support.solo import Solo, plan_of


def sums(job):
    return [row["sum"] for row in job.history]


def expected_sums(steps):
    return [sum(range(8 * step, 8 * step + 8)) for step in steps]


def reader(make, shards=2):
    data = podyard.Stream(make, shards)
    return batches_of(podyard.Step(init=None, step=None, data=data, batch_size=4), 0)


def assert_resumes_anywhere(make, steps=12):
    """From the positions after each step, a new reader gives the batches that the first did."""

    def read(batches, steps):
        return [batches.read(step, range(4))["tokens"].tolist() for step in steps]

    first = reader(make)
    whole = read(first, range(steps))
    for finished in range(1, steps):
        (again := reader(make)).seek(finished, list(first.positions(finished).values()))
        assert read(again, range(finished, steps)) == whole[finished:]
    return first.warnings(), whole


def test_train_has_the_same_bits_through_recoveries_at_other_sizes_and_resume_from(
    streamed, tmp_path
):
    calm = Solo(streamed.train(shards=2), tmp_path, steps=9).run()
    job = Solo(streamed.train(shards=2), tmp_path, steps=9, devices=3).run(2).recover(2).run(5)
    origin = Checkpointing(resume_from=str(job.save()))
    resumed = Solo(streamed.train(shards=2), tmp_path, steps=9, checkpoint=origin).run()
    assert sums(job) + sums(resumed) == sums(calm) == expected_sums(range(9))
    assert resumed.bits == calm.bits
    with pytest.raises(podyard.InvalidInput, match="trained with shards = 2, not 4"):
        Solo(streamed.train(), tmp_path, steps=9, checkpoint=origin)


@pytest.mark.parametrize(("length", "steps"), [(8, 1), (23, 2), (24, 3), (55, 6)])
def test_the_job_completes_where_a_shard_ends(streamed, tmp_path, length, steps):
    calls = []
    seen = podyard.Map(fn=lambda state, x: x + state["seen"].sum(), data=np.zeros(4), batch_size=4)
    program = streamed.step(
        lambda *shard: streamed.Numbers(*shard, length),
        hooks=[podyard.Every(100, lambda run: calls.append((run.step, run.metrics["val"])))],
        evaluate={"val": seen},
    )
    job = Solo(program, tmp_path, devices=2)
    assert job.loop.run().kind == "finished"
    assert (job.checkpoints, calls) == ([steps], [(steps, 8 * steps)])
    assert np.flatnonzero(job.state.arrays[0]).tolist() == list(range(8 * steps))
    assert (job.recover(1).loop.run().kind, job.state.step) == ("finished", steps)


def test_an_error_in_a_stream_comes_at_its_own_step(streamed, tmp_path):
    program = streamed.step(transform=lambda number, rng: number + 0 // (int(number) - 33))
    job = Solo(program, tmp_path, steps=9)
    with pytest.raises(ZeroDivisionError, match="while reading shard 1 for step 5"):
        job.loop.run()
    assert job.report.step == 4


def test_shards_are_read_side_by_side_and_keep_their_places(streamed):
    together = threading.Barrier(4)

    class Meeting(streamed.Numbers):
        def __next__(self):
            if threading.current_thread().name.startswith("stream"):
                together.wait(30)
                met.append(self.next)
            return super().__next__()

    met, batches = [], reader(Meeting, 4)
    assert [batches.read(step, range(4)).tolist() for step in (0, 1)] == [
        [0, 1, 2, 3],
        [4, 5, 6, 7],
    ]
    assert sorted(met) == list(range(8))


def test_streams_that_could_not_resume_are_refused_with_the_way_forward(streamed, tmp_path):
    class Forgetful(streamed.Numbers):
        def set_state(self, state):
            pass

    for make, message in [
        (
            lambda *_: (np.int32(n) for n in itertools.count()),
            "generator, which has no state.*Grain",
        ),
        (Forgetful, "does not resume where it was"),
        (lambda *shard: streamed.Numbers(*shard, 0), "shard 0 of the stream's 2 is empty"),
    ]:
        with pytest.raises(podyard.InvalidInput, match=message):
            reader(make)
    with pytest.raises(podyard.InvalidInput, match="shard 3 of the stream's 4 has too few"):
        Solo(streamed.step(lambda *shard: streamed.Numbers(*shard, 7)), tmp_path)
    with pytest.raises(podyard.InvalidInput, match="needs `shards`"):
        streamed.step(shards=None)
    with pytest.raises(podyard.InvalidInput, match=r"multiple of shards \(3\)"):
        streamed.train(shards=3)
    for field in "epochs", "verify_every":
        with pytest.raises(podyard.InvalidInput, match=f"{field} needs data"):
            fit_to_job(plan_of(streamed.step()), JobSpec(program="a:b", **{field: 2}))


def test_shards_that_all_give_the_same_samples_get_a_warning(streamed):
    assert "its own part" in reader(lambda *_: streamed.Numbers(0, 1)).warnings()["shards"]


@pytest.mark.parametrize("packing", ["first fit", "concatenate"])
def test_grains_packed_mixtures_resume_at_any_step(packing):
    import grain

    def make(shard, shards):
        def source(first):
            numbers = grain.MapDataset.range(first, first + 500)[shard::shards]
            return numbers.to_iter_dataset(grain.ReadOptions(2, 8))

        mixture = grain.IterDataset.mix([source(0), source(1000)], [3, 1])
        texts = mixture.map(lambda n: {"tokens": np.full(1 + n % 5, n, np.int32)})
        lengths = {"length_struct": {"tokens": 8}}
        if packing == "first fit":
            return grain.experimental.FirstFitPackIterDataset(texts, num_packing_bins=3, **lengths)
        return grain.experimental.ConcatThenSplitIterDataset(texts, **lengths)

    warnings, batches = assert_resumes_anywhere(make)
    assert not warnings and np.max(batches) >= 1000


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "packed", "interleaved", "shuffled", "parquet"])
def test_hugging_face_streams_of_local_files_resume_at_any_step(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    import datasets
    import pyarrow as pa
    from pyarrow import parquet

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    files = [str(tmp_path / f"part-{number}") for number in range(4)]
    for number, name in enumerate(files):
        rows = [{"tokens": [100 * number + n] * 3} for n in range(15)]
        if kind == "parquet":
            parquet.write_table(pa.Table.from_pylist(rows), name, row_group_size=4)
        else:
            with open(name, "w") as file:
                file.writelines(json.dumps(row) + "\n" for row in rows)

    def pack(batch):
        tokens = list(itertools.chain(*batch["tokens"]))
        return {"tokens": [tokens[at : at + 2] for at in range(0, len(tokens) - 1, 2)]}

    @functools.cache  # All shards are cut from one dataset, and must not share its state.
    def whole(*names):
        options = {"split": "train", "streaming": True, "cache_dir": str(tmp_path / "cache")}
        builder = "parquet" if kind == "parquet" else "json"
        return datasets.load_dataset(builder, data_files=list(names), **options)

    def make(shard, shards):
        def load(names):
            return whole(*names).shard(shards, shard)

        if kind == "interleaved":
            return datasets.interleave_datasets([load(files[:2]), load(files[2:])], [0.5, 0.5], 0)
        if kind == "packed":
            return load(files).map(pack, batched=True, batch_size=4)
        return load(files).shuffle(seed=0, buffer_size=7) if kind == "shuffled" else load(files)

    warnings, _ = assert_resumes_anywhere(functools.cache(make), steps=10)
    assert list(warnings) == (["replayed"] if kind == "shuffled" else [])
