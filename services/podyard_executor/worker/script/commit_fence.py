"""Keeps a host that has been replaced, and does not know it, from committing a step.

A generation leaves a *mark* in the manager's folder, removes its predecessors' unfinished steps,
and only then looks for the latest. A writer looks for a later generation's mark before it begins a
step, and again before it commits. So a stale step is either there for all workers to see from the
start, or never. Where steps are committed by a file and not by a rename, as on `gs://`, a writer
that has passed its first look can still add files to a step that its successor is writing.
"""

import contextlib
import json
import os
import re
import sys
from collections.abc import Mapping
from typing import Any

from podyard_executor.worker.script import orbax_internals

#: In a step's folder: the outline of each of its iterators.
OUTLINES_FILE = "_PODYARD_ITERATORS"


class Fence:
    """One generation's claim on a manager's folder. Other jobs that open it are not affected."""

    def __init__(self, directory: Any, job_id: str, generation: int) -> None:
        self._directory, self._generation = directory, generation
        self._mark = f".podyard-{job_id}-g"
        self._unfinished = f"{orbax_internals.UNFINISHED_SUFFIX}-{job_id}-g"
        #: What to leave in `OUTLINES_FILE` of the step that is being written.
        self.outlines: Mapping[str, str] = {}

    def claim(self) -> None:
        """Shut earlier generations out. One worker calls this, before any lists the steps."""
        if not self._directory.exists():
            return
        self.check()
        (self._directory / f"{self._mark}{self._generation}").write_text("")
        for path, number in self._numbered(self._mark):
            if number < self._generation:
                path.unlink(missing_ok=True)
        for path, number in self._numbered(self._unfinished):
            if number < self._generation:
                # A writer's rename must fail from now on, and removing many files takes time.
                with contextlib.suppress(OSError):
                    doomed = path.with_name(f"stale-{path.name}")
                    path.rename(doomed)
                    doomed.rmtree()

    def check(self) -> None:
        """End this process if a later generation has claimed the folder."""
        if any(number > self._generation for _, number in self._numbered(self._mark)):
            print("podyard: this worker has been replaced, so it saves no more", file=sys.stderr)
            os._exit(1)

    def begin(self, step_folder: Any) -> bool:
        """Check before a write. Returns whether something is in the step's way, and may go.

        What appears only after the check may be a successor's step, which must not be removed.
        """
        is_in_the_way = bool(step_folder.exists())
        self.check()
        return is_in_the_way

    def guard(self, usual: Any) -> Any:
        """Orbax's class for an unfinished step, changed to commit only for this generation."""
        fence, suffix = self, f"{self._unfinished}{self._generation}"

        class Guarded(usual):  # type: ignore[misc]
            @classmethod
            def from_final(cls, final: Any, **options: Any) -> Any:
                if usual is orbax_internals.RenamedWhenWhole and final.parent == fence._directory:
                    # Generations that write the same step must not share a folder meanwhile.
                    return cls(final.with_name(final.name + suffix), final, **options)
                return super().from_final(final, **options)

            def finalize(self, *words: Any, **options: Any) -> Any:
                if self.get_final().parent == fence._directory:
                    fence.check()
                    if fence.outlines:
                        (self.get() / OUTLINES_FILE).write_text(json.dumps(fence.outlines))
                # This is a coroutine, except in older releases of Orbax.
                return super().finalize(*words, **options)

        return Guarded

    def _numbered(self, label: str) -> list[tuple[Any, int]]:
        """What in the folder ends in this label and a generation's number, with that number."""
        pattern = re.compile(rf"{re.escape(label)}(\d+)$")
        paths = self._directory.iterdir() if self._directory.exists() else ()
        return [(path, int(found[1])) for path in paths if (found := pattern.search(path.name))]
