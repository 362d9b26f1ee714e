"""Telling a user that the file which their job missed was left out of its bundle."""

import re
from pathlib import Path

from podyard import bundles
from podyard.cli.output import note
from podyard_proto.job_verbs import JobStatus
from podyard_proto.parsing import InvalidInput

_MISSING = re.compile(r"no such file|not ?found|does not exist|cannot open", re.IGNORECASE)
_MODULE = re.compile(r"No module named '?([\w.]+)|cannot import name '(\w+)' from '([\w.]+)'")
#: Quoted text, or a word that may be a path.
_NAME = re.compile(r"""['"]([^'"\n]+)['"]|([\w./+@=-]+)""")
#: The folder in which a host unpacks a job's bundle.
_HOSTS_COPY = re.compile(r"^/.*?/jobs/[^/]+/work/")


def note_left_out(status: JobStatus, folder: Path) -> None:
    """If a job failed for want of a file that `folder` has but does not ship, say so."""
    if status.state == "failed":
        for path in left_out(status.reason, folder):
            note(
                f"podyard: {path} exists, but is left out of the job's bundle: a .gitignore or "
                ".podyardignore matches it. To ship it, name it (or its ignored folder) after a "
                "`!` in .podyardignore."
            )


def left_out(error: str, folder: Path) -> list[Path]:
    """The ignored paths in `folder` that the text of an error calls missing."""
    names = []
    for whole, member, package in _MODULE.findall(error):
        module = (whole or f"{package}.{member}").replace(".", "/")
        names += [f"{root}{module}{suffix}" for root in ("", "src/") for suffix in (".py", "")]
    for line in filter(_MISSING.search, error.splitlines()):
        names += [_HOSTS_COPY.sub("", quoted or word) for quoted, word in _NAME.findall(line)]
    try:
        return [folder / name for name in bundles.ignored_among(folder, names)]
    except (InvalidInput, OSError):
        return []  # The job's own error matters more than that this folder cannot be read.
