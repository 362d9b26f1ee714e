"""The names in a job's checkpoint folder, which is local or at a URL.

Nothing can stop a stale worker from writing to storage. So a checkpoint's name holds its generation
and its lead's host, and no two checkpoints ever use the same path. Any function here may block, and
raises `OSError` if storage fails.
"""

import contextlib
import errno
import os
import re
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path

from podyard_executor.common.snapshot_slots import Damaged
from podyard_proto.hosts import Checkpoint, Save
from podyard_shared import storage
from podyard_shared.storage import Location
from podyard_shared.storage.local import LocalLocation

#: Its groups are the step, the generation, and the suffix of a checkpoint that is unfinished.
_NAME = re.compile(r"step-(\d+)-g(\d+)-[\w-]+(\..*tmp.*)?")
_MARK = ".podyard-folder"
#: These two are Orbax's.
_DRAFT_SUFFIX = ".orbax-checkpoint-tmp"
COMMIT_FILE = "commit_success.txt"


def checkpoint_name(save: Save, host: str) -> str:
    """The name of the checkpoint that `save` asks for, with `host` as its lead."""
    return f"step-{save.step:08d}-g{save.generation}-{host}"


def draft_of(checkpoint: Location) -> Location:
    """Where a checkpoint is until it is committed. An object store cannot rename a folder."""
    is_local = isinstance(checkpoint, LocalLocation)
    return checkpoint.parent / (checkpoint.name + _DRAFT_SUFFIX) if is_local else checkpoint


def commit(checkpoint: Location) -> None:
    """Make a finished draft the checkpoint, in one step."""
    draft = draft_of(checkpoint)
    (draft / COMMIT_FILE).write(f"Checkpoint commit was successful to {checkpoint}".encode())
    if isinstance(checkpoint, LocalLocation):
        os.rename(str(draft), checkpoint.path)
        parent = os.open(checkpoint.path.parent, os.O_RDONLY)
        try:
            os.fsync(parent)
        finally:
            os.close(parent)


def is_whole(checkpoint: Location) -> bool:
    if isinstance(checkpoint, LocalLocation):
        return _DRAFT_SUFFIX not in checkpoint.name
    return (checkpoint / COMMIT_FILE).is_file()


def whole_checkpoints(folder: Location) -> Iterator[Checkpoint]:
    """The finished checkpoints in a job's folder, from the newest."""
    names = (_NAME.fullmatch(child) for child in folder.children())
    found = [(int(name[1]), int(name[2]), name[0]) for name in names if name and not name[3]]
    for step, generation, name in sorted(found, reverse=True):
        if is_whole(folder / name):
            yield Checkpoint(step, generation, str(folder / name))


def find_checkpoint(path: str) -> Location:
    """The checkpoint at a path, or the newest in a job's folder."""
    found = storage.locate(path)
    if newest := next(whole_checkpoints(found), None):
        return storage.locate(newest.path)
    if not found.children():
        raise Damaged(f"there is no checkpoint at {path}")
    return found


def prepare(folder: str, marked: str) -> str:
    """Make `folder`, and return the mark of the folder `marked`.

    A mark is a random text in a file, which the first host to come writes. Hosts that read
    different marks do not share their storage, and membership warns of that.
    """
    if not isinstance(local := storage.locate(folder), LocalLocation):
        return "url"
    mark = Path(str(storage.locate(marked)), _MARK)
    try:
        local.path.mkdir(parents=True, exist_ok=True)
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


def prune(folder: Location, kept: Sequence[Checkpoint]) -> None:
    """Remove the checkpoints and partial writes that are not kept, up to the newest kept one.

    Anything of a later step or generation may still be being written, and stays.
    """
    newest, names = kept[-1], {checkpoint.path.rpartition("/")[2] for checkpoint in kept}
    for child in folder.children():
        name = _NAME.fullmatch(child)
        if not name or child in names:
            continue
        if int(name[1]) <= newest.step and int(name[2]) <= newest.generation:
            _remove(folder / child)


def discard(checkpoint: Location) -> None:
    """Remove a checkpoint, and whatever a failed write of it left."""
    _remove(checkpoint)
    if isinstance(checkpoint, LocalLocation):
        draft_of(checkpoint).remove()


def _remove(checkpoint: Location) -> None:
    """If this is cut short, what is left does not pass for a whole checkpoint."""
    if not isinstance(checkpoint, LocalLocation):
        (checkpoint / COMMIT_FILE).remove()
    elif is_whole(checkpoint):
        draft = draft_of(checkpoint)
        with contextlib.suppress(OSError):
            os.rename(checkpoint.path, str(draft))
            checkpoint = draft
    checkpoint.remove()
