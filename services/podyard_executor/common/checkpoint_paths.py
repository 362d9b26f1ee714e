"""A job's checkpoint folder, local or at a URL.

Storage cannot be fenced, so a checkpoint's name holds its generation and its writer, and no two
writers ever meet. All of this may block.
"""

import contextlib
import errno
import os
import re
import secrets
from collections.abc import Sequence
from pathlib import Path

from etils import epath

from podyard_executor.common.slots import Damaged
from podyard_proto.hosts import Checkpoint, Save

_NAME = re.compile(r"step-(\d+)-g(\d+)-[\w-]+(\..*tmp.*)?")
_MARK = ".podyard-folder"


def locate(path: str) -> epath.Path:
    return epath.Path(path if "://" in path else os.path.abspath(os.path.expanduser(path)))


def checkpoint_path(folder: str, save: Save, host: str) -> str:
    return str(locate(folder) / f"step-{save.step:08d}-g{save.generation}-{host}")


def find_checkpoint(path: str) -> epath.Path:
    """The checkpoint at a path, or the newest in a job's folder."""
    found = locate(path)
    if not found.is_dir():
        raise Damaged(f"there is no checkpoint at {path}")
    names = (_NAME.fullmatch(child.name) for child in found.iterdir())
    whole = [(int(name[1]), int(name[2]), name[0]) for name in names if name and not name[3]]
    return found / max(whole)[2] if whole else found


def prepare(folder: str, marked: str) -> str:
    """Make the folder, and return the mark in `marked`: the same on all hosts that share it."""
    if "://" in folder:
        locate(folder).mkdir(parents=True, exist_ok=True)
        return "url"
    mark = Path(locate(marked), _MARK)
    try:
        Path(locate(folder)).mkdir(parents=True, exist_ok=True)
        if not mark.exists():
            draft = mark.with_suffix(f".{secrets.token_hex(8)}")
            try:
                draft.write_text(draft.suffix)
                with contextlib.suppress(OSError):  # Another host was first.
                    os.link(draft, mark)
            finally:
                draft.unlink(missing_ok=True)
        return mark.read_text() if mark.exists() else ""
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return ""  # There may be room by the time of the first checkpoint.
        raise


def prune(folder: str, kept: Sequence[Checkpoint]) -> None:
    """Remove what the newest kept checkpoint has overtaken: old ones, strays and partial writes."""
    newest, names = kept[-1], {locate(checkpoint.path).name for checkpoint in kept}
    for child in locate(folder).iterdir():
        name = _NAME.fullmatch(child.name)
        if not name or child.name in names:
            continue
        if int(name[1]) <= newest.step and int(name[2]) <= newest.generation:
            child.rmtree(missing_ok=True)


def discard(path: str) -> None:
    """Remove what a failed write left."""
    target = locate(path)
    for child in target.parent.iterdir():
        if child.name.partition(".")[0] == target.name:
            child.rmtree(missing_ok=True)
