"""Programs that read a stream of numbered samples, and hooks that record what they are given."""

import json
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import podyard


class Numbers:
    """Shard s gives s, s + shards, s + 2 * shards and so on, below `length`."""

    def __init__(self, shard, shards, length=10**9, pace=0):
        self.next, self.shards, self.length, self.pace = shard, shards, length, pace

    def __next__(self):
        if self.next >= self.length:
            raise StopIteration
        time.sleep(self.pace)
        self.next += self.shards
        return np.int32(self.next - self.shards)

    def get_state(self):
        return self.next

    def set_state(self, state):
        self.next = state


def train(make=Numbers, shards=None, **options):
    """Its metric "sum" adds up a step's samples, and its weight depends on them all."""

    def loss(params, batch, key):
        return jnp.mean((params["w"] - jnp.sin(batch)) ** 2), {
            "sum": podyard.Mean(batch.sum(), 0.25)
        }

    return podyard.Train(
        init=lambda key: {"w": jnp.zeros(())},
        loss=loss,
        optimizer=optax.adam(0.1),
        data=podyard.Stream(make, shards),
        batch_size=8,
        partitions=4,
        **options,
    )


def step(make=Numbers, shards=4, **options):
    """Its state counts how often each number has been seen, and is sharded."""
    return podyard.Step(
        init=lambda key: {"seen": jnp.zeros(2**15, jnp.int32)},
        step=lambda state, batch, key: (
            {"seen": state["seen"].at[batch].add(1)},
            {"sum": batch.sum()},
        ),
        sharding=lambda shapes, mesh: {"seen": jax.P("data")},
        data=podyard.Stream(make, shards),
        batch_size=8,
        **options,
    )


def program(form="train", folder=None, length=10**9, pace=0, every=7):
    """Its hook writes down each call, and does what files in `folder` ask of it."""
    job = podyard.job()
    loading_rank = job.rank

    def hook(run):
        state = run.state()
        call = {
            "step": run.step,
            "rows": [row["step"] for row in run.history],
            "seen": int(state["state"]["seen"].sum()) if form == "step" else None,
            "job": [job.id, job.name, job.steps, job.params["form"], loading_rank, job.rank],
            "is_here": run.output_dir == job.output_dir == Path.cwd(),
        }
        with open(Path(folder, "calls"), "a") as calls:
            print(json.dumps(call), file=calls)
        if (slow := Path(folder, "slow")).exists():
            time.sleep(5)
            slow.unlink()
        if Path(folder, "raise").exists():
            raise KeyError("the hook's own mistake")
        if Path(folder, "stop").exists():
            run.stop()

    return {"train": train, "step": step}[form](
        lambda shard, shards: Numbers(shard, shards, length, pace),
        hooks=[podyard.Every(every, hook)] if folder else [],
    )
