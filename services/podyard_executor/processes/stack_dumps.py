"""Lets any Python process of a job write its threads' stacks to the file that `VARIABLE` names.

`ASK` has Python write them, between two instructions of the main thread. `FORCE` is for a main
thread that is in native code: `faulthandler` writes them at once, but reads other threads' frames
while they change, so it is the last resort. A process ignores both signals by default, so neither
can end one that has not been set up.

A job may have any Python, so this needs only the standard library, and nothing new in that.
"""

import faulthandler
import os
import signal
import sys

VARIABLE = "PODYARD_STACKS"
ASK, FORCE = signal.SIGURG, signal.SIGWINCH
_MOST_FRAMES = 100


def install() -> None:
    """Answer both signals. The file stays open, which is how the executor knows that we will."""
    try:
        fd = _open()
    except (KeyError, OSError):
        return
    asked, pause = [False], signal.pause

    def on_ask(*_: object) -> None:
        asked[:] = [True]
        write()

    def pause_for_another_signal() -> None:
        asked[:] = [True]
        while asked:
            asked.clear()
            pause()

    signal.signal(ASK, on_ask)
    signal.siginterrupt(ASK, False)
    signal.pause = pause_for_another_signal
    faulthandler.register(FORCE, fd)


def write() -> None:
    """Write the stacks as `faulthandler` does, with the main thread last. Any thread may."""
    threading = sys.modules.get("threading")
    threads = threading.enumerate() if threading and hasattr(threading, "main_thread") else []
    names = {thread.ident: thread.name for thread in threads}
    main = threading.main_thread().ident if threading and threads else None
    lines = [f"Process {os.getpid()}"]
    for ident, top in sorted(sys._current_frames().items(), key=lambda item: item[0] == main):
        lines.append(f"Thread {ident:#x} [{names.get(ident, '')}] (most recent call first):")
        frames = [top]
        while frames[-1].f_back and len(frames) < _MOST_FRAMES:
            frames.append(frames[-1].f_back)
        for frame in frames:
            code = frame.f_code
            if frame.f_globals is not globals():
                lines.append(
                    f'  File "{code.co_filename}", line {frame.f_lineno} in {code.co_name}'
                )
    try:
        with open(_open(), "wb", buffering=0) as file:
            file.write("\n".join([*lines, ""]).encode(errors="replace"))
    except (KeyError, OSError):
        pass  # An error in a signal's handler would be raised in the job's own code.


def _open() -> int:
    return os.open(os.environ[VARIABLE], os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
