"""GPT-2 in plain JAX, for weights from Hugging Face such as distilbert/distilgpt2."""

from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers
from huggingface_hub import hf_hub_download
from safetensors import safe_open

MODEL = "distilbert/distilgpt2"
HEAD_WIDTH = 64  # In every size of GPT-2.


def load_weights(model=MODEL):
    """Only the file's table of contents is read here."""
    return safe_open(hf_hub_download(model, "model.safetensors"), "numpy")


def load_text(context, model=MODEL):
    """The English that ships with Python, as rows of `context + 1` tokens."""
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on.
        tokenizers.set_max_threads(1)  # A thread left running would make recovery slower.
        tokenizer = tokenizer.compile()
    tokens = tokenizer.encode(" ".join(" ".join(topics.values()).split())).ids
    rows = len(tokens) // (context + 1)
    return np.array(tokens[: rows * (context + 1)], np.int32).reshape(rows, -1)


def init(key, weights, layers=None):
    """The parameters. `layers` keeps only the first few blocks, for a quick try."""
    named = {name.removeprefix("transformer."): array for name, array in weights.items()}

    def affine(name):
        return {"weight": named[f"{name}.weight"], "bias": named[f"{name}.bias"]}

    parts = "ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"
    count = layers or sum(name.endswith(".ln_1.weight") for name in named)
    return {
        "tokens": named["wte.weight"],
        "positions": named["wpe.weight"],
        "blocks": [
            {part.replace(".c", ""): affine(f"h.{layer}.{part}") for part in parts}
            for layer in range(count)
        ],
        "ln_f": affine("ln_f"),
    }


def logits(params, tokens):
    """Of the next token, at each position of each row."""

    def dense(layer, x):
        return x @ layer["weight"] + layer["bias"]

    def norm(layer, x):
        centred = x - x.mean(axis=-1, keepdims=True)
        scale = jax.lax.rsqrt(jnp.mean(centred**2, axis=-1, keepdims=True) + 1e-5)
        return centred * scale * layer["weight"] + layer["bias"]

    x = params["tokens"][tokens] + params["positions"][: tokens.shape[1]]
    for block in params["blocks"]:
        qkv = dense(block["attn_attn"], norm(block["ln_1"], x))
        heads = jnp.split(qkv.reshape(*tokens.shape, -1, HEAD_WIDTH), 3, axis=2)
        attended = jax.nn.dot_product_attention(*heads, is_causal=True)
        x += dense(block["attn_proj"], attended.reshape(x.shape))
        x += dense(block["mlp_proj"], jax.nn.gelu(dense(block["mlp_fc"], norm(block["ln_2"], x))))
    return norm(params["ln_f"], x) @ params["tokens"].T
