"""A byte-level transformer on a packed mixture of two streams, with W&B and samples of its text."""

from pydoc_data.topics import topics

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax

import podyard

CONTEXT, WIDTH, HEADS, LAYERS = 64, 96, 4, 2


def documents(shard, shards):
    """One shard's endless stream: four parts prose to one part code, packed into full rows."""

    def source(texts):
        return grain.MapDataset.source(texts)[shard::shards].repeat()

    def encode(text):
        return {"tokens": np.frombuffer(f"{text}\n".encode(), np.uint8).astype(np.int32)}

    paragraphs = [text for topic in topics.values() for text in topic.split("\n\n")]
    np.random.default_rng(0).shuffle(paragraphs)
    code = [text for text in paragraphs if ">>>" in text]
    prose = [" ".join(text.split()) for text in paragraphs if ">>>" not in text]
    mixture = grain.MapDataset.mix([source(prose), source(code)], [4, 1]).map(encode)
    # The texts are in memory, so Grain needs no threads to read them.
    stream = mixture.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    return grain.experimental.ConcatThenSplitIterDataset(stream, length_struct={"tokens": CONTEXT})


def init(key):
    keys = iter(jax.random.split(key, 3 + 4 * LAYERS))

    def dense(rows, columns, scale=1.0):
        return jax.random.normal(next(keys), (rows, columns)) * scale / rows**0.5

    def block():
        attention = {"qkv": dense(WIDTH, 3 * WIDTH), "mix": dense(WIDTH, WIDTH, 0.2)}
        return attention | {"up": dense(WIDTH, 4 * WIDTH), "down": dense(4 * WIDTH, WIDTH, 0.2)}

    ends = {"embed": dense(256, WIDTH, 6), "unembed": dense(WIDTH, 256, 0.2)}
    return ends | {"position": dense(CONTEXT, WIDTH, 2), "blocks": [block() for _ in range(LAYERS)]}


def predict(params, tokens, segments):
    """The logits of the next byte. No byte attends to another document in its row."""

    def norm(x):
        return x * jax.lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + 1e-6)

    mask = segments[:, None, :, None] == segments[:, None, None, :]
    x = params["embed"][tokens] + params["position"]
    for block in params["blocks"]:
        qkv = jnp.split((norm(x) @ block["qkv"]).reshape(*x.shape[:2], 3 * HEADS, -1), 3, axis=2)
        attended = jax.nn.dot_product_attention(*qkv, mask=mask, is_causal=True)
        x += attended.reshape(x.shape) @ block["mix"]
        x += jax.nn.gelu(norm(x) @ block["up"]) @ block["down"]
    return norm(x) @ params["unembed"]


def loss(params, batch, key):
    tokens, segments = batch["tokens"], batch["tokens_segment_ids"]
    logits = predict(params, tokens, segments)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:])
    counts = segments[:, :-1] == segments[:, 1:]
    return podyard.Mean((losses * counts).sum(), counts.sum())


def log_to_wandb(run):
    import wandb  # Only rank 0 needs it.

    if wandb.run is None:  # A restart is a new process, which goes on with the same run.
        job = podyard.job()
        wandb.init(id=job.id, name=job.name, config=job.params, dir=job.output_dir, resume="allow")
    for row in run.history:
        wandb.log(row["metrics"], step=row["step"])
    if run.is_last:
        wandb.finish()


def write_sample(run):
    params, rng = run.state("params")["params"], np.random.default_rng(0)
    tokens = np.frombuffer(b"The ".ljust(CONTEXT), np.uint8).astype(np.int32)[None]
    for at in range(4, CONTEXT):
        logits = np.asarray(jax.jit(predict)(params, tokens, np.ones_like(tokens)))[0, at - 1]
        tokens[0, at] = np.argmax(logits / 0.6 + rng.gumbel(size=256))
    text = bytes(tokens[0].tolist()).decode(errors="replace")
    (run.output_dir / f"sample-{run.step}.txt").write_text(text)


def program(learning_rate=5e-3, log_every=10, sample_every=100):
    schedule = optax.warmup_cosine_decay_schedule(0, learning_rate, 10, podyard.job().steps)
    return podyard.Train(
        init=init,
        loss=loss,
        optimizer=optax.adamw(schedule, b2=0.95),
        data=podyard.Stream(documents),
        batch_size=16,
        partitions=4,
        hooks=[podyard.Every(log_every, log_to_wandb), podyard.Every(sample_every, write_sample)],
    )
