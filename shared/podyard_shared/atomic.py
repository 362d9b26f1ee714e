"""Writing a file so that a reader finds the old content or the new, and never a part."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: Path, *, mode: int = 0o666, durable: bool = False) -> Iterator[BinaryIO]:
    """Opens a draft beside `path`, which takes its place if the block ends without an error.

    The umask applies to `mode`. With `durable`, the file also survives a loss of power.
    """
    draft = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    if durable:
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write(path: Path, content: bytes, *, mode: int = 0o666, durable: bool = False) -> None:
    """Replaces `path` with `content` in one step."""
    with replacing(path, mode=mode, durable=durable) as file:
        file.write(content)
