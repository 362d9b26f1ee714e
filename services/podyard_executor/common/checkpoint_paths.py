"""The names in a job's checkpoint folder, which is local or at a URL.

Nothing can stop a stale worker from writing to storage. So a checkpoint's name holds its generation
and its host, and no two writers ever use the same path. Any function here may block.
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

#: Its groups are the step, the generation, and the suffix of a checkpoint that is unfinished.
_NAME = re.compile(r"step-(\d+)-g(\d+)-[\w-]+(\..*tmp.*)?")
_MARK = ".podyard-folder"


def locate(path: str) -> epath.Path:
    """A URL or a local path, as an absolute path that works with any kind of storage."""
    return epath.Path(path if "://" in path else os.path.abspath(os.path.expanduser(path)))


def checkpoint_path(folder: str, save: Save, host: str) -> str:
    """Where `host` writes the checkpoint that `save` asks for."""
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
    """Make `folder`, and return the mark of the folder `marked`.

    A mark is a random text in a file, which the first host to come writes. Hosts that read
    different marks do not share their storage, and membership warns of that.
    """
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
                # Unlike a rename, a link fails if another host was first, whose mark stays.
                with contextlib.suppress(OSError):
                    os.link(draft, mark)
            finally:
                draft.unlink(missing_ok=True)
        return mark.read_text() if mark.exists() else ""
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return ""  # There may be room by the time of the first checkpoint.
        raise


def prune(folder: str, kept: Sequence[Checkpoint]) -> None:
    """Remove the checkpoints and partial writes that are not kept, up to the newest kept one.

    Anything of a later step or generation may still be being written, and stays.
    """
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
