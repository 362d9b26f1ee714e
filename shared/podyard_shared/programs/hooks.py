"""`podyard.Every`, and the `Run` that its function is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from podyard_proto.parsing import InvalidInput
from podyard_shared.programs.common import PyTree, check_count


@dataclass(frozen=True, kw_only=True)
class Run:
    """A job between two steps, as a hook sees it."""

    job_id: str
    #: The number of steps that are finished.
    step: int
    #: Whether the job completes at this step.
    is_last: bool
    #: This step's metrics, with its evaluation's if it had one.
    metrics: dict[str, float | None]
    #: A row for each step since this hook's last call, as `Client.history` gives them.
    history: list[dict[str, Any]]
    output_dir: Path
    #: `state()` fetches the state as NumPy trees, under the names that `podyard.load` uses.
    #: `state("params")` fetches only that one.
    state: Callable[..., dict[str, PyTree]]
    #: `stop()` completes the job at this step.
    stop: Callable[[], None]


@dataclass(frozen=True)
class Every:
    """A hook: `fn(run)` is called on rank 0 after every n-th step, and after the last."""

    n: int
    fn: Callable[[Run], object]

    def __post_init__(self) -> None:
        check_count("Every's n", self.n)
        if not callable(self.fn):
            raise InvalidInput(f"Every needs a function of (run), not {self.fn!r:.80}")


def check_hooks(hooks: object) -> None:
    if not (isinstance(hooks, Sequence) and all(isinstance(hook, Every) for hook in hooks)):
        raise InvalidInput("hooks must be a list such as [podyard.Every(100, log)]")
