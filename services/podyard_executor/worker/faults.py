"""How a worker's exception becomes the reason for its exit."""

import os
import time
import traceback

import podyard_executor
from podyard_proto.hosts import Exit, ExitKind
from podyard_proto.limits import REASON_CHARS
from podyard_proto.parsing import InvalidInput

#: A frame whose file name contains one of these is the executor's or the import system's.
_OWN_CODE = os.path.dirname(podyard_executor.__file__), "<frozen importlib", "importlib/__init__.py"
_HEADLINE_CHARS = 500


class Fault(Exception):
    """An error whose cause the runtime has itself diagnosed, so that it needs no traceback."""

    def __init__(self, kind: ExitKind, detail: str, hosts: tuple[str, ...] = ()) -> None:
        """`hosts` are those that are suspected of causing it."""
        super().__init__(detail)
        self.kind = kind
        self.hosts = hosts


def exit_for(error: BaseException) -> Exit:
    """The exit that reports an exception to the executor.

    Anything but a `Fault` or `InvalidInput` is taken for an error in the user's program. Its
    detail is a one-line summary, and then as much of the traceback's end as fits.
    """
    if isinstance(error, Fault):
        return Exit(error.kind, str(error)[:REASON_CHARS], time.time(), error.hosts)
    if isinstance(error, InvalidInput):
        return Exit("fatal", str(error)[:REASON_CHARS], time.time())
    headline = f"{type(error).__name__}: {error}".partition("\n")[0][:_HEADLINE_CHARS]
    room = REASON_CHARS - len(headline) - 1
    detail = f"{headline}\n{_users_traceback(error)[-room:]}"
    # A program's text may hold anything, and JSON cannot carry a lone surrogate.
    return Exit("error", detail.encode(errors="replace").decode(), time.time())


def _users_traceback(error: BaseException) -> str:
    """The traceback without our own frames, unless it has no others."""
    report = traceback.TracebackException.from_exception(error)
    users = [frame for frame in report.stack if not any(p in frame.filename for p in _OWN_CODE)]
    report.stack[:] = users or report.stack
    return "".join(report.format()).rstrip()
