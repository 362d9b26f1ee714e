"""What decides which samples a step takes, as entries of a state's recipe.

A job may go on with these changed, since adding data is a fair thing to do, but it says so. Older
states lack them, and then nothing is known.
"""

from collections.abc import Mapping

from podyard_executor.worker.data.batches import Batches
from podyard_executor.worker.data.streams.batches import StreamBatches

#: Each entry's name in a message.
_SETTINGS = {"seed": "seed", "shuffle": "shuffle", "data_length": "the data's length"}
KEYS = frozenset({*_SETTINGS, "data_digest"})


def recipe(batches: Batches | StreamBatches) -> dict[str, int]:
    # `shards` is not among the `KEYS` that may change, since each position belongs to one shard.
    fixed = {"shards": batches.shards} if isinstance(batches, StreamBatches) else {}
    return fixed | {
        "seed": batches.seed,
        "shuffle": int(batches.shuffles),
        "data_length": batches.fingerprint.length,
        "data_digest": batches.fingerprint.digest,
    }


def changes(before: Mapping[str, int], now: Mapping[str, int]) -> str:
    """How the order of samples differs between two recipes, or "" if it is not known to."""
    found = []
    for key, name in _SETTINGS.items():
        if key in before and before[key] != now[key]:
            show = bool if key == "shuffle" else int
            found.append(f"{name} was {show(before[key])} and is {show(now[key])}")
    # The settings choose the samples in a digest, so digests compare only if those are the same.
    digests = {before.get("data_digest", 0), now["data_digest"]}
    if not found and len(digests - {0}) > 1:
        return "the same indices give other samples"
    return ", ".join(found)
