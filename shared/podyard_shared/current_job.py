"""`podyard.job()`: what a job's own code may know of the job that it runs in.

The executor puts the facts in the environment, so they reach commands and their children too.
A command may have packages of its own, so this module needs only the standard library.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from podyard_proto.job import JobSpec

#: What this process knows better than its environment does, in the same variables.
_own: dict[str, str] = {}


class Job:
    """The job that this process is part of.

    Each attribute is read when it is asked for. So a program may keep the `Job` that it got while
    it was being loaded, and find the worker's `rank` in it later.
    """

    @property
    def id(self) -> str:
        return _read("PODYARD_JOB_ID")

    @property
    def name(self) -> str:
        return _read("PODYARD_JOB_NAME")

    @property
    def steps(self) -> int | None:
        """How many steps the job is to take. With `epochs`, that is known once it has loaded."""
        return _number("PODYARD_STEPS")

    @property
    def params(self) -> dict[str, Any]:
        return dict(json.loads(_read("PODYARD_PARAMS") or "{}"))

    @property
    def output_dir(self) -> Path:
        """The folder for the files that the job makes."""
        return Path(_read("PODYARD_OUTPUT_DIR")).absolute()

    @property
    def rank(self) -> int | None:
        """This worker's rank; `None` while the program is only being loaded."""
        return _number("PODYARD_RANK")

    def __repr__(self) -> str:
        return f"Job(id={self.id!r}, name={self.name!r}, rank={self.rank})"


def job() -> Job | None:
    """The job that this code runs in, or `None` outside any."""
    return Job() if _read("PODYARD_JOB_ID") else None


def variables(job_id: str, spec: "JobSpec", workdir: os.PathLike[str]) -> dict[str, str]:
    """The environment from which `job` answers, but for the rank."""
    return {
        "PODYARD_JOB_ID": job_id,
        "PODYARD_JOB_NAME": spec.name,
        "PODYARD_STEPS": str(spec.steps or ""),
        "PODYARD_PARAMS": json.dumps(spec.params, ensure_ascii=False, separators=(",", ":")),
        "PODYARD_OUTPUT_DIR": os.fspath(workdir),
    }


@contextlib.contextmanager
def loading(spec: "JobSpec") -> Iterator[None]:
    """While a program loads, give it the same answers in a template, a worker and `podyard check`.

    A program that is only being checked has no job yet, so its id is "check".
    """
    _own.clear()
    _own.update(variables(_read("PODYARD_JOB_ID") or "check", spec, Path.cwd()), PODYARD_RANK="")
    try:
        yield
    finally:
        del _own["PODYARD_RANK"]


def set_steps(steps: int | None) -> None:
    """Record how many steps the program has turned out to need."""
    _own["PODYARD_STEPS"] = str(steps or "")


def _read(name: str) -> str:
    return _own.get(name, os.environ.get(name, ""))


def _number(name: str) -> int | None:
    text = _read(name)
    return int(text) if text else None
