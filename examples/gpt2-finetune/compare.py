"""Compares gpt2.py's logits with those of `transformers`. Needs that and `torch` as well."""

import gpt2
import numpy as np
import torch
import transformers

tokens = gpt2.load_text(context=63)[:4]
file = gpt2.load_weights()
weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
ours = np.asarray(gpt2.logits(gpt2.init(None, weights), tokens))
with torch.no_grad():
    model = transformers.AutoModelForCausalLM.from_pretrained(gpt2.MODEL).eval()
    theirs = model(torch.from_numpy(tokens).long()).logits.numpy()

print(f"transformers {transformers.__version__}, torch {torch.__version__}")
print(f"{ours.size:,} logits from {theirs.min():.0f} to {theirs.max():.0f}")
print(f"largest difference: {np.abs(ours - theirs).max():.1e}")
print(f"the same likeliest token at {np.mean(ours.argmax(-1) == theirs.argmax(-1)):.0%} of places")
np.testing.assert_allclose(ours, theirs, atol=2e-3)
