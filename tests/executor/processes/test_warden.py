import signal
import socket
import subprocess
import sys

import pytest

from podyard_executor.processes import warden


@pytest.mark.parametrize("attempt", range(5))
def test_sigterm_reaches_a_command_that_has_only_just_started(attempt):
    ours, theirs = socket.socketpair()
    ours.settimeout(20)
    ours.sendall(b"T")
    command = [sys.executable, "-IS", warden.__file__, str(theirs.fileno()), "sleep", "600"]
    with (
        subprocess.Popen(command, pass_fds=[theirs.fileno()]),
        theirs,
        ours,
        ours.makefile() as news,
    ):
        _pid, code = int(news.readline()), int(news.readline())
    assert code == -signal.SIGTERM
