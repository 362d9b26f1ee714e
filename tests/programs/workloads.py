"""Programs for the tests that need a real cluster."""

import os
import time
from pathlib import Path

import jax
import numpy as np
import optax

import podyard

ROWS = np.random.default_rng(0).normal(size=(4000, 4)).astype(np.float32)


class Source:
    """It notes each read in a file."""

    def __init__(self, length, log=None, bad=()):
        self.length, self.log, self.bad = length, log, bad

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index in self.bad:
            raise OSError("a damaged record")
        if self.log and "PODYARD_RANK" in os.environ:
            with open(self.log, "a") as file:
                print(os.environ["PODYARD_HOST"], index, file=file)
        return {"x": ROWS[index], "index": index}


def paced(hold, seconds, slow_host=None):
    """While the file `hold` exists, the job is slow enough for a test to interfere."""

    def transform(sample, rng):
        if hold and Path(hold).exists():
            is_slow = slow_host in (None, os.environ["PODYARD_HOST"])
            time.sleep(seconds if is_slow else 0)
        return sample

    return transform


def scores(hold=None, **options):
    return podyard.Map(
        init=lambda key: {"w": jax.numpy.arange(4.0) + 1},
        fn=lambda state, batch: {"total": batch["index"], "rows": batch["x"] * state["w"]},
        aggregate={"total": "sum", "rows": "gather"},
        data=Source(3995, bad={1001}),
        transform=paced(hold, 0.03),
        batch_size=24,
        partitions=6,
        tolerate_failures=True,
        **options,
    )


def regression(hold=None, slow_host=None, log=None):
    def errors(params, batch):
        return (batch["x"] @ params["w"] - batch["x"].sum(axis=1)) ** 2

    pace = paced(hold, 0.01, slow_host)
    return podyard.Train(
        init=lambda key: {"w": jax.random.normal(key, (4,))},
        loss=lambda params, batch, key: errors(params, batch).mean(),
        optimizer=optax.sgd(0.002),
        data=Source(48, log),
        transform=lambda s, rng: pace(s, rng) | {"x": s["x"] + np.float32(rng.normal())},
        batch_size=12,
        partitions=12,
        evaluate={"val": podyard.Map(fn=errors, data=[{"x": x} for x in ROWS[:21]], batch_size=8)},
        eval_every=50,
    )
