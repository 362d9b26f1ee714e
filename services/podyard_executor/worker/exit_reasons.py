"""How a worker's exception becomes the reason for its exit."""

import os
import re
import time
import traceback

import podyard_executor
from podyard_proto.hosts import Exit, ExitKind
from podyard_proto.limits import REASON_CHARS
from podyard_proto.parsing import InvalidInput

#: A frame whose file name contains one of these is the executor's, an import's or a pool's.
_OWN_CODE = (
    os.path.dirname(podyard_executor.__file__),
    "<frozen importlib",
    "importlib/__init__.py",
    "concurrent/futures/",
)
_HEADLINE_CHARS = 500
#: XLA begins each of its messages with a status, such as `INTERNAL: `.
_XLA_STATUS = re.compile(r"[A-Z_]{4,}: ")
#: XLA has one type for all errors, so a failed collective is known by the library that it names,
#: or by a status that only the network gives.
_NETWORK = re.compile(
    r"^(UNAVAILABLE|DEADLINE_EXCEEDED):|\b(gloo|nccl|megascale|coordination service)"
    r"|\b(ICI|slice failure|connection (reset|closed|refused)|socket closed)\b",
    re.IGNORECASE,
)
#: Running out of memory and a callback's exception are the program's own, wherever they happen.
_PROGRAMS_OWN = re.compile(r"RESOURCE_EXHAUSTED|out of memory|Traceback", re.IGNORECASE)


class WorkerFault(Exception):
    """An error whose cause the runtime has itself diagnosed, so that it needs no traceback."""

    def __init__(
        self, kind: ExitKind, detail: str, hosts: tuple[str, ...] = (), *, is_passing: bool = False
    ) -> None:
        """`hosts` are those that are suspected of causing it. `is_passing` is as in `Exit`."""
        super().__init__(detail)
        self.kind = kind
        self.hosts = hosts
        self.is_passing = is_passing


def exit_for(error: BaseException) -> Exit:
    """The exit that reports an exception to the executor.

    Anything but a `WorkerFault`, `InvalidInput` or a failed collective is taken for an error in the
    user's program. Its detail is a one-line summary, and then as much of the traceback's end as
    fits. Devices run behind the host, so XLA's errors may be raised wherever a result is read.
    """
    if isinstance(error, WorkerFault):
        return Exit(
            error.kind, str(error)[:REASON_CHARS], time.time(), error.hosts, error.is_passing
        )
    if isinstance(error, InvalidInput):
        return Exit("fatal", str(error)[:REASON_CHARS], time.time())
    if _is_failed_collective(error):
        # All of the text is kept, since the executor looks in it for a fault of its own devices.
        return Exit("collective", " ".join(str(error).split())[:REASON_CHARS], time.time())
    headline = _headline(error)[:_HEADLINE_CHARS]
    room = REASON_CHARS - len(headline) - 1
    detail = f"{headline}\n{_users_traceback(error)[-room:]}"
    # A program's text may hold anything, and JSON cannot carry a lone surrogate.
    return Exit("error", detail.encode(errors="replace").decode(), time.time())


def _headline(error: BaseException) -> str:
    """The error in one line. XLA quotes a callback's traceback, which ends with the real error."""
    first, *rest = f"{type(error).__name__}: {error}".split("\n")
    if _XLA_STATUS.match(str(error)) and first.endswith("Traceback (most recent call last):"):
        return next((line for line in rest if line and not line.startswith(" ")), first)
    return first


def _is_failed_collective(error: BaseException) -> bool:
    text = str(error)
    is_xlas = isinstance(error, RuntimeError | ValueError) and _XLA_STATUS.match(text)
    return bool(is_xlas and _NETWORK.search(text) and not _PROGRAMS_OWN.search(text))


def _users_traceback(error: BaseException) -> str:
    """The traceback without our own frames, unless it has no others."""
    report = traceback.TracebackException.from_exception(error)
    users = [frame for frame in report.stack if not any(p in frame.filename for p in _OWN_CODE)]
    report.stack[:] = users or report.stack
    return "".join(report.format()).rstrip()
