"""When the saved position of a Grain iterator holds for another number of workers.

Grain's handler writes a file for each process, and refuses to restore with another count. Yet one
position does fit any size if it counts the whole batch's samples. Equal positions are no proof of
that, since workers that each read their own slice also count alike. So the iterator's *outline*,
the shape of the datasets under it, must also be the same on all workers, before and after.
"""

import hashlib
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from podyard_proto.parsing import InvalidInput

_POSITION_FILE = re.compile(r"process_\d+-of-(\d+)\.json")
_ELASTIC = "elastic"
ADVICE = (
    "use grain.experimental.ElasticIterator, or let every worker read the whole batch and take its "
    "own rows"
)


def outline(iterator: object) -> str:
    """A text that differs if Grain iterators read different samples; "" where that is unknown."""
    grain = sys.modules.get("grain") or sys.modules.get("grain.python")
    if grain is None or not isinstance(iterator, getattr(grain, "DatasetIterator", ())):
        return ""
    if type(iterator).__name__ == "ElasticIterator":
        return _ELASTIC
    kinds = grain.MapDataset, grain.IterDataset, grain.DatasetIterator
    found, seen, waiting = [], {id(iterator)}, [iterator]
    while waiting:
        fields = getattr(node := waiting.pop(), "__dict__", {})
        if isinstance(node, grain.MapDataset):
            # Slices, seeds and sizes of batches are all numbers. Iterators' numbers are counters.
            numbers = sorted(item for item in fields.items() if type(item[1]) is int)
            found.append(repr((type(node).__name__, len(node), numbers)))
        for value in fields.values():
            for child in value[:1000] if isinstance(value, list | tuple) else [value]:
                if isinstance(child, kinds) and id(child) not in seen:
                    seen.add(id(child))
                    waiting.append(child)
    return hashlib.sha256(repr(sorted(found)).encode()).hexdigest()[:16] if found else ""


def common_outline(outlines: Sequence[str]) -> str:
    """The outline of all workers' iterators; "" if they differ."""
    return outlines[0] if len(set(outlines)) == 1 else ""


def saved_size(files: Mapping[str, bytes]) -> int | None:
    """For how many processes these files hold an iterator's position; `None` if they hold more."""
    names = [_POSITION_FILE.fullmatch(name) for name in files]
    return int(names[0][1]) if names and names[0] and all(names) else None


def fits_any_size(files: Mapping[str, bytes], saved_outline: str) -> bool:
    return bool(saved_outline) and len(set(files.values())) == 1


def resized(
    name: str, files: Mapping[str, bytes], saved_outline: str, iterator: Any, size: int
) -> dict[str, bytes]:
    """An iterator's files for `size` processes. Raises `InvalidInput` if they cannot be had."""
    if not fits_any_size(files, saved_outline) or outline(iterator) != saved_outline:
        raise InvalidInput(
            f"the iterator {name!r} was saved by {saved_size(files)} workers, and its position "
            f"does not hold for {size}: samples would be repeated or skipped. Go back to that "
            f"size; for any size, {ADVICE}"
        )
    position = next(iter(files.values()))
    return {f"process_{index}-of-{size}.json": position for index in range(size)}
