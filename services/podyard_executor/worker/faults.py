"""How a worker's exception becomes the reason for its exit."""

import os
import time
import traceback

from podyard_proto.hosts import Exit, ExitKind
from podyard_proto.limits import REASON_CHARS
from podyard_proto.parsing import InvalidInput

_OWN_CODE = os.path.dirname(os.path.dirname(__file__)), "<frozen importlib", "importlib/__init__.py"


class Fault(Exception):
    """An end that the runtime itself has diagnosed."""

    def __init__(self, kind: ExitKind, detail: str, hosts: tuple[str, ...] = ()) -> None:
        super().__init__(detail)
        self.kind = kind
        self.hosts = hosts


def exit_for(error: BaseException) -> Exit:
    if isinstance(error, Fault):
        return Exit(error.kind, str(error)[:REASON_CHARS], time.time(), error.hosts)
    if isinstance(error, InvalidInput):
        return Exit("fatal", str(error)[:REASON_CHARS], time.time())
    report = traceback.TracebackException.from_exception(error)
    theirs = [frame for frame in report.stack if not any(p in frame.filename for p in _OWN_CODE)]
    report.stack[:] = theirs or report.stack
    headline = f"{type(error).__name__}: {error}".partition("\n")[0][:500]
    text = "".join(report.format()).rstrip()[len(headline) + 1 - REASON_CHARS :]
    # A program's text may hold anything, and JSON cannot carry a lone surrogate.
    detail = f"{headline}\n{text}".encode(errors="replace").decode()
    return Exit("error", detail, time.time())
