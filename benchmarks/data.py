"""The cache's hit rates, and how Map's time and memory grow with the data.

python benchmarks/data.py [cache map]
"""

import contextlib
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import psutil

import podyard
from podyard_executor.common import sample_cache
from podyard_executor.worker.data.batches import Batches
from podyard_proto.job import Cache

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import Cluster

SAMPLES, SAMPLE_BYTES, BATCH, EPOCHS = 2048, 12 * 1024, 64, 20
MAP_SAMPLES, ROUNDS = 12_800, 3


class Images:
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return np.zeros(SAMPLE_BYTES, np.uint8)


def hit_rates():
    """Through the workers' own reading path, with the order that a job would have."""
    program = podyard.Step(init=None, step=None, data=Images(), batch_size=BATCH)
    print(f"{EPOCHS} shuffled epochs of twice the cache's size (target: adaptive at least 45%)")
    for policy in "adaptive", "lru":
        batches = Batches(program, 0, 1)
        fd = sample_cache.create(Cache(policy, SAMPLES * SAMPLE_BYTES / 2 / 1e9))
        batches.samples.use_cache(sample_cache.SampleCache(fd, policy))
        for step in range(EPOCHS * SAMPLES // BATCH):
            batches.read(step, range(BATCH))
        usage = sample_cache.usage(fd)
        os.close(fd)
        warm = usage.hits / (SAMPLES * (EPOCHS - 1))
        print(f"  {policy:<8} {usage.hit_rate:.1%} in all, {warm:.1%} after the first epoch")


def one_pass(cluster, samples):
    """The seconds from the first batch to the last, of the whole job, and a worker's peak MB."""
    spec = {
        "program": "embeddings:program",
        "workdir": Path(__file__).with_name("workloads"),
        "params": {"samples": samples},
        "resources": {"workers": 2},
    }
    job, peak = cluster.client.submit(spec, ship=False), 0
    while (status := cluster.client.status(job)).ended_at is None:
        for worker in status.workers:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, psutil.Process(worker.pid).memory_info().rss if worker.pid else 0)
        time.sleep(0.1)
    assert status.state == "completed", status.reason
    assert len(podyard.load(status.checkpoint)["result"]["rows"]) == samples
    shutil.rmtree(Path(status.checkpoint).parent)
    rows = cluster.client.history(job)
    # The first row is stamped after its batch, so that batch is counted as an average one.
    stepping_s = (rows[-1]["time"] - rows[0]["time"]) * len(rows) / (len(rows) - 1)
    return stepping_s, status.run_time_s, peak / 1e6


def map_scaling():
    with tempfile.TemporaryDirectory() as path, Cluster(Path(path), hosts=2) as cluster:
        runs = [[one_pass(cluster, n * MAP_SAMPLES) for n in (1, 10)] for _ in range(ROUNDS)]
    small, large = (
        [median(c) for c in zip(*size, strict=True)] for size in zip(*runs, strict=True)
    )
    print(f"Map over {MAP_SAMPLES:,} samples and ten times as many (target: 11x, flat memory)")
    names = "batches, s", "whole job, s", "peak of a worker, MB"
    for name, one, ten in zip(names, small, large, strict=True):
        print(f"  {name:<21} {one:7.1f} {ten:7.1f} {ten / one:6.2f}x")


if __name__ == "__main__":
    parts = {"cache": hit_rates, "map": map_scaling}
    for part in sys.argv[1:] or parts:
        parts[part]()
