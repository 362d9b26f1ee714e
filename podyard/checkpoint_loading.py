"""`podyard.load`, which takes a checkpoint's path or the id of the job that wrote it."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from podyard_executor.worker import checkpoint_loading as from_storage
from podyard_proto.parsing import InvalidInput
from podyard_shared.job_ids import is_job_id


def load(
    checkpoint: str | os.PathLike[str],
    like: dict[str, Any] | None = None,
    only: str | Iterable[str] | None = None,
    *,
    best: bool = False,
    url: str | None = None,
) -> dict[str, Any]:
    """A checkpoint as a dict of NumPy trees: `params` and `opt_state`, or `only` some of them.

    The trees are dicts and lists. For those that `like` has too, they take its types, such as
    optax's states and typed keys. Raises `ValueError` if the checkpoint cannot be used.

    A job's id stands for its newest checkpoint, or with `best` for the one that `keep_best` kept.
    It is fetched from the cluster at `url`.
    """
    if not (isinstance(checkpoint, str) and is_job_id(checkpoint)) or os.path.exists(checkpoint):
        if best:
            raise InvalidInput(f"`best` needs a job's id, and {checkpoint} is a path")
        return from_storage.load(checkpoint, like, only)
    from podyard.client import Client
    from podyard.errors import PodyardError

    # The usual temporary folder is often in memory, and too small for a model.
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "podyard"
    cache.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f"{checkpoint}-", dir=cache))
    is_in_use = False
    try:
        with Client(url) as client:
            client.fetch(checkpoint, to=folder, checkpoint=True, best=best)
        trees = from_storage.load(folder, like, only)
        # The rows of a large `Map` are read only when they are asked for.
        is_in_use = (folder / f"outputs-{checkpoint}").exists()
        return trees
    except InvalidInput as error:
        # The folder is about to go, and its name means nothing to the user.
        why = str(error).replace(str(folder), f"the checkpoint of {checkpoint}")
        raise InvalidInput(why) from error
    except PodyardError as error:
        if error.code == "not_found":
            raise InvalidInput(str(error)) from None
        raise
    finally:
        if is_in_use:
            atexit.register(shutil.rmtree, folder, ignore_errors=True)
        else:
            shutil.rmtree(folder, ignore_errors=True)
