"""Finding the state that a generation starts from.

Membership names a *source*: a step, the hosts that have a snapshot of it, and a checkpoint to fall
back on. A generation with no source starts the job, from `resume_from`, `init_from` or `init`.
"""

import dataclasses
import errno
import functools
import os
import sys
from collections.abc import Callable

from msgspec.structs import replace

from podyard_executor.common.snapshot_slots import Damaged
from podyard_executor.worker.checkpoints.databases import StorageError, patiently
from podyard_executor.worker.checkpoints.reading import (
    matching_arrays,
    read_checkpoint,
    read_parameters,
)
from podyard_executor.worker.checkpoints.trial import try_storage
from podyard_executor.worker.data import order_recipe
from podyard_executor.worker.exit_reasons import WorkerFault
from podyard_executor.worker.forms.base import Plan
from podyard_executor.worker.snapshots.base import Snapshotter
from podyard_executor.worker.state.arrays import Bookmark, Manifest, ProgramState
from podyard_proto.hosts import Source
from podyard_proto.job import JobSpec
from podyard_proto.parsing import InvalidInput
from podyard_shared import storage

#: How long a read from storage that fails is tried again, and how long the trial of a store is.
_PATIENCE_S = 300.0
_TRIAL_PATIENCE_S = 20.0


def restore(
    spec: JobSpec,
    plan: Plan,
    source: Source | None,
    snapshotter: Snapshotter,
    start: Callable[[ProgramState], None],
) -> dict[str, str]:
    """Call `start` with the state from a snapshot here, else from a peer's, else from storage.

    Returns warnings for the job's status, by topic. If no state can be read, raises a
    `WorkerFault` that says what was wrong with each.
    """
    warnings: dict[str, str] = {}
    lazily = snapshotter.restores_lazily

    def check_and_start(state: ProgramState) -> None:
        if _without_order(state.manifest) != _without_order(plan.manifest):
            raise InvalidInput("the program's state has changed its shape since the job began")
        warnings.update(_order_warning(state, plan))
        start(state)

    @functools.cache
    def open_checkpoint(path: str) -> ProgramState:
        return read_checkpoint(path, lazily=True, patience_s=_PATIENCE_S)

    def from_storage() -> ProgramState:
        if source is None:
            state = _first_state(spec, plan, lazily=lazily)
            warnings.update(_order_warning(state, plan))
            manifest = replace(plan.manifest, bookmark=state.manifest.bookmark)
            return dataclasses.replace(state, manifest=manifest)
        if not source.checkpoint:
            raise Damaged(f"no snapshot of step {source.step} is left")
        return open_checkpoint(source.checkpoint)

    if source is None:
        _require_storage(os.environ["PODYARD_CHECKPOINT_DIR"])
    try:
        snapshotter.restore(check_and_start, from_storage)
    except Damaged as error:
        # Membership can try an older source. A job that cannot read its first state has none.
        detail = "; ".join([*snapshotter.restore_errors, str(error)])
        raise WorkerFault("unreadable" if source else "fatal", detail) from error
    except StorageError as error:
        raise WorkerFault(
            "unreadable" if source else "fatal", str(error), is_passing=True
        ) from error
    if source and source.checkpoint and open_checkpoint.cache_info().currsize:
        step = open_checkpoint(source.checkpoint).step
        print(f"podyard: restored step {step} from the checkpoint", file=sys.stderr)
    return warnings


def _require_storage(folder: str) -> None:
    """Fail a job that is about to begin if this host could not save it."""
    try:
        patiently(lambda: try_storage(folder), _TRIAL_PATIENCE_S if storage.is_url(folder) else 0)
    except (OSError, Damaged) as error:
        cause = f"cannot use the checkpoint folder {folder}: {error}"
        if not (isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)):
            raise WorkerFault("fatal", cause) from error
        print(f"podyard: {cause}", file=sys.stderr)  # There may be room by the first checkpoint.


def check_origin(spec: JobSpec, plan: Plan) -> None:
    """Raise `InvalidInput` if the job's `resume_from` or `init_from` does not suit the program.

    It is for `podyard check`, so it passes over a checkpoint that is not in a folder here.
    """
    try:
        if (path := spec.checkpoint.resume_from) and os.path.isdir(path):
            _resumed_state(spec, plan, path, lazily=True)
        if (path := spec.checkpoint.init_from) and os.path.isdir(path):
            read_parameters(plan.param_leaves, path, lazily=True)
    except (Damaged, StorageError) as error:
        raise InvalidInput(str(error)) from error


def _without_order(manifest: Manifest) -> Manifest:
    recipe = {
        name: value for name, value in manifest.recipe.items() if name not in order_recipe.KEYS
    }
    return Manifest(manifest.leaves, recipe)


def _order_warning(state: ProgramState, plan: Plan) -> dict[str, str]:
    if not (changes := order_recipe.changes(state.manifest.recipe, plan.manifest.recipe)):
        return {}
    return {
        "order": f"the order of samples changed after step {state.step}, so some may be repeated "
        f"or missed: {changes}"
    }


def _first_state(spec: JobSpec, plan: Plan, *, lazily: bool) -> ProgramState:
    if path := spec.checkpoint.resume_from:
        return _resumed_state(spec, plan, path, lazily=lazily)
    params = None
    if path := spec.checkpoint.init_from:
        params = read_parameters(plan.param_leaves, path, lazily=lazily, patience_s=_PATIENCE_S)
    return ProgramState(0, plan.manifest, plan.initial(params))


def _resumed_state(spec: JobSpec, plan: Plan, path: str, *, lazily: bool) -> ProgramState:
    """Another job's checkpoint, which must have this program's arrays and recipe."""
    state = read_checkpoint(path, lazily=lazily, patience_s=_PATIENCE_S)
    stored_arrays = zip(state.manifest.leaves, state.arrays, strict=True)
    arrays = matching_arrays(plan.manifest.leaves, stored_arrays, path)
    for name, value in _without_order(plan.manifest).recipe.items():
        if (stored := state.manifest.recipe.get(name)) != value:
            raise InvalidInput(
                f"the checkpoint {path} was trained with {name} = {stored}, not {value}; "
                "to take only its parameters, use init_from"
            )
    if (steps := plan.steps or spec.steps) and state.step > steps:
        raise InvalidInput(
            f"the checkpoint {path} is at step {state.step}, past steps = {steps}; "
            "`steps` counts from the start of the first job"
        )
    # The stream goes on, but what the other job's hooks did or were owed ends with that job.
    bookmark = Bookmark(positions=state.manifest.bookmark.positions)
    manifest = replace(plan.manifest, recipe=state.manifest.recipe, bookmark=bookmark)
    return ProgramState(state.step, manifest, arrays)
