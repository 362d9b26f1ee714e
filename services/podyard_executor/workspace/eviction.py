"""Removing an entry from a cache in which each entry is a folder."""

import shutil
import time
from pathlib import Path


def evict(folder: Path) -> None:
    """Renames the folder and then deletes it, so that half an entry is never found by its name."""
    shutil.rmtree(folder.rename(folder.with_name(f"dropped-{time.time_ns()}")))
