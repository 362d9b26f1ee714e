"""Every private name of Orbax's manager that Podyard uses. Look here first when a release breaks.

A script may have any Orbax. If one of these fails, the job warns, and goes on with no snapshots.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import orbax.checkpoint as ocp
from orbax.checkpoint import checkpoint_manager
from orbax.checkpoint._src.path import atomicity, atomicity_defaults

#: The item's name in a checkpoint that is no `Composite`.
DEFAULT_ITEM = "default"
RenamedWhenWhole: Any = atomicity.AtomicRenameTemporaryPath
UNFINISHED_SUFFIX: str = atomicity.TMP_DIR_SUFFIX


def temporary_path_class(directory: Any, options: ocp.CheckpointManagerOptions) -> Any:
    """The class by which a manager with these options would commit its steps."""
    chosen = getattr(options, "atomicity_options", None)
    return options.temporary_path_class or atomicity_defaults.get_default_temporary_path_class(
        directory, **({"atomicity_options": chosen} if chosen else {})
    )


def is_finishing_thread() -> bool:
    """Whether this is the thread on which a manager finishes a write."""
    return threading.current_thread().name == "save_finalize"


@contextlib.contextmanager
def before_writing(manager: Any, begin: Callable[[Any], bool]) -> Iterator[None]:
    """Call `begin` with a step's folder, if Orbax decides to write it, before it is touched.

    Orbax would remove whatever is at that path. It does so only if `begin` returns true.
    """
    checkpointer = manager._checkpointer
    usual = checkpointer.save

    def save(folder: Any, *more: Any, force: bool = False, **named: Any) -> Any:
        may_remove = begin(folder)
        return usual(folder, *more, force=force and may_remove, **named)

    checkpointer.save = save
    try:
        yield
    finally:
        del checkpointer.save


def has_one_item(manager: Any, default: bool) -> bool:
    """Whether a manager is for a single unnamed item. One that does not know takes `default`."""
    manager._default_item.set_if_none(default)
    return bool(manager._default_item.get())


def args_by_item(manager: Any, items: Any, keywords: Any, args: Any, *, saving: bool) -> Any:
    """The arguments of `save` or `restore`, in the old style or the new, as those of each item."""
    is_one = manager._default_item.get()
    manager._validate_args(items, args)
    if args is not None:
        return {DEFAULT_ITEM: args} if is_one else dict(args.items())
    given: list[Mapping[str, Any]] = [
        {} if value is None else {DEFAULT_ITEM: value} if is_one else value
        for value in (items, keywords)
    ]
    found = {}
    for name in {*given[0], *given[1]}:
        kinds = checkpoint_manager._get_args_for_key(manager._checkpointer.handler, name)
        found[name] = kinds[0 if saving else 1](given[0].get(name), **given[1].get(name) or {})
    return found


def handler_of(manager: Any, name: str, args: Any) -> Any:
    return manager._checkpointer.handler._get_or_set_handler(name, args)


def json_file_name(handler: Any) -> str:
    return str(handler._filename)


def step_folder(manager: Any, step: int) -> Any:
    return manager._get_write_step_directory(step, manager.directory)
