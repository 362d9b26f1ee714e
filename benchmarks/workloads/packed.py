"""A tiny model on a stream: a packed Grain mixture, or JSON lines through Hugging Face."""

import time
from pathlib import Path

import jax
import numpy as np
import optax

import podyard


def grain_shard(shard, shards):
    import grain

    def source(seed):
        return grain.MapDataset.range(10**7)[shard::shards].shuffle(seed)

    texts = grain.MapDataset.mix([source(0), source(1)], [3, 1])
    texts = texts.map(lambda n: {"tokens": np.full(16 + n % 32, n % 256, np.int32)})
    stream = texts.to_iter_dataset(grain.ReadOptions(0, 0))
    return grain.experimental.ConcatThenSplitIterDataset(stream, length_struct={"tokens": 32})


def program(kind, folder, points):
    """For 80 steps from each of the `points`, the job takes five steps a second."""
    if kind == "grain":
        import grain  # noqa: F401

        make = grain_shard
    else:
        import datasets

        files = sorted(map(str, Path(folder).glob("*.jsonl")))
        options = {"split": "train", "streaming": True, "cache_dir": f"{folder}/cache"}

        def make(shard, shards):
            return datasets.load_dataset("json", data_files=files[shard::shards], **options)

    def pace(run):
        time.sleep(0.2 * any(point <= run.step < point + 80 for point in points))

    return podyard.Train(
        init=lambda key: jax.random.normal(key, (256,)),
        loss=lambda params, batch, key: (params[batch["tokens"]] ** 2).mean(),
        optimizer=optax.sgd(0.1),
        data=podyard.Stream(make),
        batch_size=200,
        partitions=4,
        hooks=[podyard.Every(1, pace)],
    )
