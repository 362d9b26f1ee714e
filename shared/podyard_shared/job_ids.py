"""What a job id looks like: "j-" and hexadecimal digits, such as j-4f2a91c07b.

A sweep's id has "s-" instead.
"""

import re
from hashlib import blake2b

_PREFIX = "j-"
_BYTES = 5
_PATTERN = re.compile(f"{_PREFIX}[0-9a-f]+")


def is_job_id(text: str) -> bool:
    """Whether the text has the form of a job id. No such job need exist."""
    return _PATTERN.fullmatch(text) is not None


def is_whole(text: str) -> bool:
    """Whether the text is a job id with all its digits, and so not a prefix of one."""
    return is_job_id(text) and len(text) == len(_PREFIX) + 2 * _BYTES


def starts_with(some_id: str, text: str) -> bool:
    """Whether the text begins a job's or a sweep's id, with or without its "j-" or "s-"."""
    digits = some_id[len(_PREFIX) :]
    return digits.startswith(text) or (len(text) > len(_PREFIX) and some_id.startswith(text))


def sweep_from_seed(seed: str) -> str:
    return "s-" + from_seed(seed).removeprefix(_PREFIX)


def from_seed(seed: str) -> str:
    """An id that looks random, though a core that draws no random numbers can make it."""
    return _PREFIX + blake2b(seed.encode(), digest_size=_BYTES).hexdigest()


def to_number(job_id: str) -> int:
    return int(job_id.removeprefix(_PREFIX), 16)


def from_number(number: int) -> str:
    return f"{_PREFIX}{number:0{2 * _BYTES}x}"
