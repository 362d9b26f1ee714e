"""What a job id looks like: "j-" and hexadecimal digits, such as j-4f2a91c07b."""

import re
from hashlib import blake2b

_PREFIX = "j-"
_BYTES = 5
_PATTERN = re.compile(f"{_PREFIX}[0-9a-f]+")


def is_job_id(text: str) -> bool:
    """Whether the text has the form of a job id. No such job need exist."""
    return _PATTERN.fullmatch(text) is not None


def from_seed(seed: str) -> str:
    """An id that looks random, though a core that draws no random numbers can make it."""
    return _PREFIX + blake2b(seed.encode(), digest_size=_BYTES).hexdigest()


def to_number(job_id: str) -> int:
    return int(job_id.removeprefix(_PREFIX), 16)


def from_number(number: int) -> str:
    return f"{_PREFIX}{number:0{2 * _BYTES}x}"
