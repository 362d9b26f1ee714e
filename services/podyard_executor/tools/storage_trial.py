"""For `podyard doctor`: tries a folder with a small checkpoint, as a job does at its start."""

from podyard_executor.common.snapshot_slots import Damaged
from podyard_executor.tools import request_loop
from podyard_executor.worker.checkpoints.trial import try_storage
from podyard_proto.parsing import InvalidInput


def failure_in(folder: str) -> str:
    """Why the folder takes no checkpoint; empty if it does."""
    try:
        try_storage(folder)
    except (OSError, Damaged, InvalidInput) as error:
        return str(error)
    return ""


if __name__ == "__main__":
    request_loop.serve(str, failure_in)
