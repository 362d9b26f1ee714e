"""Collecting the stacks of a job's processes, in the gentlest way that each one answers to.

First comes an order, which a worker's own thread obeys. Then come the signals of `stack_dumps`.
"""

import asyncio
import contextlib
import os
import re
import time
from collections.abc import Callable, Collection
from pathlib import Path

import psutil

from podyard_executor.processes import stack_dumps
from podyard_proto import limits
from podyard_proto.debug_verbs import Stack

_MOST_PROCESSES = 32
_MOST_FILE_BYTES = 8 * limits.MIB
_MOST_CHARS = 128 * limits.KIB
_FRAME_CHARS = 300
#: How long each way of asking is given, and how long all of them together.
_ANSWER_S = 0.5
_ALL_S = 4.0
_POLL_S = 0.02

_THREAD = re.compile(r"(?:Current t|T)hread 0x\w+ (?:\[(.*)\] )?\(most recent call first\):")
_FRAME = re.compile(r'  File "(.*)", line (\S+) in (.*)')
#: Hosts keep libraries in different folders, and their ranks' stacks must still compare equal.
_LIBRARY_FOLDER = re.compile(
    r".*/(?:site|dist)-packages/|.*/(?=podyard_(?:executor|shared|proto)/)|.*/lib/(?=python3)"
)
_BACKGROUND = ("podyard_", "python3", "<frozen ")

#: A thread's name, and its frames with the innermost first.
_Thread = tuple[str, list[str]]


async def collect(
    roots: Collection[int],
    file: Path,
    workdir: Path,
    order: Callable[[], bool],
    mask: Callable[[str], str],
) -> list[Stack]:
    """The stacks of the processes `roots` and their descendants. The first is the worker.

    `order` tells the worker to write its own, and returns whether it can be told.
    """
    deadline = time.monotonic() + _ALL_S
    processes, able = await asyncio.to_thread(_find, roots, file)
    if able:
        os.truncate(file, 0)
        if order():
            await _wait_until(lambda: bool(_dumps(file)))
    dumps = _dumps(file) if able else {}
    for process in able:
        if process.pid not in dumps:
            _signal(process, stack_dumps.ASK)
    if able:
        await _wait_until(lambda: {process.pid for process in able} <= _dumps(file).keys())
        dumps = _dumps(file)
    for process in able:
        if process.pid not in dumps and time.monotonic() < deadline:
            dumps[process.pid] = await _force(process, file)

    stacks, room = [], _MOST_CHARS
    for process in processes:
        with contextlib.suppress(psutil.Error):
            name = "worker" if process is processes[0] else mask(process.name())
            threads = parse(dumps.get(process.pid, ""), workdir)
            for stack in _stacks(name, threads or [_state_of(process)], mask):
                if stack not in stacks and room > 0:
                    stacks.append(stack)
                    room -= len(ascii(stack))
    return stacks


def parse(dump: str, workdir: Path) -> list[_Thread]:
    """The threads of one process's dump, with the main one first."""
    threads: list[_Thread] = []
    for line in dump.splitlines():
        if found := _THREAD.fullmatch(line):
            threads.append((found[1] or "", []))
        elif threads and (found := _FRAME.fullmatch(line)):
            path = found[1].removeprefix(f"{os.path.realpath(workdir)}/")
            path = _LIBRARY_FOLDER.sub("", path, count=1)
            threads[-1][1].append(f"{path}:{found[2]} in {found[3]}")
    return threads[::-1]


def _stacks(process: str, threads: list[_Thread], mask: Callable[[str], str]) -> list[Stack]:
    return [
        Stack(
            process,
            mask(name)[:_FRAME_CHARS] if at else "main",
            tuple(mask(frame)[:_FRAME_CHARS] for frame in reversed(frames)),
            is_main=not at,
            is_background=bool(at) and all(frame.startswith(_BACKGROUND) for frame in frames),
        )
        for at, (name, frames) in enumerate(threads)
    ]


def _state_of(process: psutil.Process) -> _Thread:
    return "", [f"{process.name()} is {process.status()}, and gives no Python stack"]


def _find(roots: Collection[int], file: Path) -> tuple[list[psutil.Process], list[psutil.Process]]:
    """The processes, and those of them that can write their stacks now."""
    processes, able = [], []
    for pid in roots:
        with contextlib.suppress(psutil.Error):
            processes += [root := psutil.Process(pid), *root.children(recursive=True)]
    del processes[_MOST_PROCESSES:]
    path = os.path.realpath(file)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            # One that has closed the file may have another under the same descriptor.
            has_file = any(one.path == path for one in process.open_files())
            if has_file and process.status() != psutil.STATUS_STOPPED:
                able.append(process)
    return processes, able


async def _force(process: psutil.Process, file: Path) -> str:
    """`faulthandler` names no process and marks no end, so this reads until the file rests."""
    os.truncate(file, 0)
    _signal(process, stack_dumps.FORCE)
    text = ""

    def is_whole() -> bool:
        nonlocal text
        before, text = text, _read(file)
        return bool(text) and text == before

    await _wait_until(is_whole)
    return _dumps(file).get(process.pid) or text.partition("Process ")[0]


def _dumps(file: Path) -> dict[int, str]:
    parts = re.split(r"^Process (\d{1,10})\n", _read(file), flags=re.MULTILINE)
    return dict(zip(map(int, parts[1::2]), parts[2::2], strict=True))


def _read(file: Path) -> str:
    # The job can put anything in the file's place, and a pipe must not block the executor.
    with open(os.open(file, os.O_RDONLY | os.O_NONBLOCK), "rb") as source:
        return (source.read(_MOST_FILE_BYTES) or b"").decode(errors="replace")


def _signal(process: psutil.Process, number: int) -> None:
    with contextlib.suppress(psutil.Error):
        process.send_signal(number)


async def _wait_until(is_done: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _ANSWER_S
    while not is_done() and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_S)
