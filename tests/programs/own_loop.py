"""A script with its own loop, whose state tells whether any batch was repeated or skipped.

    python own_loop.py SWITCHES [STEPS] [iterator=elastic|whole|sliced] [pace=SECONDS]
                       [every=N] [also=N,N,...]

It stores `every` so many steps, and `also` those named.

All of its sums are of integers, so they are the same at any size. A file in SWITCHES named
`hang-HOST` makes that host's worker hang once.
"""

import os
import sys
import time
from pathlib import Path

import grain
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import podyard

BATCH = 12
SAMPLES = grain.MapDataset.range(997).shuffle(seed=1).repeat()


def batches_of(kind):
    """An iterator, and the function that gives this process's rows of one of its elements."""
    rank, size = jax.process_index(), jax.process_count()
    one_thread = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    if kind == "whole":
        return iter(SAMPLES.batch(BATCH).to_iter_dataset(one_thread)), lambda x: x[rank::size]
    if kind == "sliced":
        return iter(
            SAMPLES[rank::size].to_iter_dataset(one_thread).batch(BATCH // size)
        ), np.asarray
    shard = grain.sharding.ShardByJaxProcess()
    elastic = grain.experimental.ElasticIterator(SAMPLES, BATCH, shard, read_options=one_thread)
    return elastic, np.asarray


def main(switches, steps=10**6, iterator="elastic", every=100, also="", pace=0.01):
    jax.distributed.initialize()
    mesh = Mesh(jax.devices(), ("data",))
    split, whole = NamedSharding(mesh, PartitionSpec("data")), NamedSharding(mesh, PartitionSpec())
    shardings = {"checksum": whole, "count": whole, "rows": split, "key": whole}

    @jax.jit(out_shardings=shardings)
    def init():
        zero = jnp.zeros((), jnp.int32)
        rows = jnp.arange(12 * 5).reshape(12, 5)
        return {"checksum": zero, "count": zero, "rows": rows, "key": jax.random.key(0)}

    @jax.jit(out_shardings=shardings, donate_argnums=0)
    def train_step(state, batch):
        return {
            "checksum": (state["checksum"] * 31 + batch.sum()) % 65521,
            "count": state["count"] + 1,
            "rows": state["rows"] + 1,
            "key": jax.random.fold_in(state["key"], 1),
        }

    batches, own_rows = batches_of(iterator)
    options = ocp.CheckpointManagerOptions(
        save_interval_steps=int(every), save_on_steps=[int(n) for n in also.split(",") if n]
    )
    manager = podyard.CheckpointManager(os.environ["PODYARD_CHECKPOINT_DIR"], options=options)
    state, done = init(), manager.latest_step()
    if done:
        args = ocp.args.Composite(
            state=ocp.args.StandardRestore(state),
            notes=ocp.args.JsonRestore(),
            data=grain.checkpoint.CheckpointRestore(batches),
        )
        restored = manager.restore(done, args=args)
        state = restored.state
        assert restored.notes == {"step": done} and state["count"].item() == done
        for shard in state["rows"].addressable_shards:
            assert (shard.data == np.arange(60).reshape(12, 5)[shard.index] + done).all()
    print(f"began {os.environ['PODYARD_GENERATION']} after {done} under {os.getppid()}")
    hang = Path(switches, f"hang-{os.environ['PODYARD_HOST']}")
    for step in range((done or 0) + 1, int(steps) + 1):
        batch = jax.make_array_from_process_local_data(split, own_rows(next(batches)))
        state = train_step(state, batch)
        podyard.report(step, checksum=state["checksum"], count=state["count"])
        args = ocp.args.Composite(
            state=ocp.args.StandardSave(state),
            notes=ocp.args.JsonSave({"step": step}),
            data=grain.checkpoint.CheckpointSave(batches),
        )
        manager.save(step, args=args)
        time.sleep(float(pace))
        if hang.exists():
            hang.unlink()
            time.sleep(600)
    manager.close()


if __name__ == "__main__":
    words = [word for word in sys.argv[1:] if "=" not in word]
    main(*words, **dict(word.split("=") for word in sys.argv[1:] if "=" in word))
