"""The lines of a log are the same however the output was cut into reads."""

import asyncio
import os

import pytest

from podyard_executor.processes import pipes
from support import eventually


@pytest.mark.parametrize("read", [1, 7, 4096])
@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        ("a\r\n\r\n\n  b \n", ["a", "", "", "  b "]),
        ("\r1/3\r2/3\r3/3\ndone", ["3/3", "done"]),
        ("1/2\r2/2\r", ["2/2"]),
        ("损失 🙂\u2028می\u200cشود\n", ["损失 🙂\u2028می\u200cشود"]),
        ("损" * 25 + "\n", ["损" * 21, "损" * 4]),
        ("x" * 64 + "\n", ["x" * 64]),
    ],
)
async def test_lines(printed, expected, read, monkeypatch):
    monkeypatch.setattr(pipes.limits, "LOG_LINE_BYTES", 64)
    lines, data = [], printed.encode()
    pipe = pipes.LinePipe(lines.append)
    for at in range(0, len(data), read):
        os.write(pipe.fd, data[at : at + read])
        await asyncio.sleep(0)
    os.close(pipe.fd)
    await pipe.closed.wait()
    assert lines == expected


async def test_a_bar_that_has_not_ended_is_shown_once(monkeypatch):
    monkeypatch.setattr(pipes, "_REDRAW_S", 0.01)
    lines = []
    pipe = pipes.LinePipe(lines.append)
    os.write(pipe.fd, b"\r1/9\r2/9")
    await eventually(lambda: lines)
    os.close(pipe.fd)
    await pipe.closed.wait()
    assert lines == ["2/9"]
