"""What makes a command's next start fast: a template to fork it from, and JAX's cache."""

import asyncio
import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from podyard_executor.common import peers, script_files
from podyard_executor.common.protocol import Context, LoadProgram
from podyard_executor.common.snapshot_slots import Damaged
from podyard_executor.processes.process_tree import ProcessSetup
from podyard_executor.processes.templates import Template
from podyard_proto.hosts import Generation, Peer
from podyard_shared import atomic

_PYTHON = re.compile(r"python[\d.]*")
#: Python's options that a template can be started with as well.
_OPTION = re.compile(r"-[uBObsPq]+|-[WX].+")
# With -c, Python puts the working folder first, where a job's file could stand in for our modules.
_START = (
    "import sys; sys.flags.safe_path or sys.path.pop(0); "
    "from podyard_executor.worker.script.template import main; main()"
)
_LOADING_S = 300.0
#: A job keeps the compiled programs of this many sets of hosts.
_CACHES_KEPT = 4


def split_python(command: Sequence[str]) -> tuple[list[str], list[str]] | None:
    """A command as Python with its options, and a script or `-m` with its own; else `None`."""
    if not _PYTHON.fullmatch(os.path.basename(command[0])):
        return None
    at = 1
    while at < len(command) and (command[at] in ("-W", "-X") or _OPTION.fullmatch(command[at])):
        at += 2 if command[at] in ("-W", "-X") else 1
    words = list(command[at:])
    is_module = len(words) > 1 and words[0] == "-m"
    is_script = bool(words) and words[0].endswith(".py") and not words[0].startswith("-")
    return (list(command[:at]), words) if is_module or is_script else None


def cache_folder(executables: Path, generation: Generation) -> str:
    """The folder for JAX's compilation cache in a generation. May block.

    Each set of hosts has its own, so that all ranks compile or none does: collectives on CPU and
    GPU give up on a rank that is still compiling when the others are long done.
    """
    hosts = repr([member.peer.host for member in generation.members]).encode()
    folder = executables / script_files.CACHE_FOLDER / hashlib.sha256(hosts).hexdigest()[:12]
    folder.mkdir(parents=True, exist_ok=True)
    folder.touch()
    for old in sorted(folder.parent.iterdir(), key=os.path.getmtime)[:-_CACHES_KEPT]:
        shutil.rmtree(old, ignore_errors=True)
    return str(folder)


class ScriptTemplate:
    """A command's template on this host, which exists once its script has listed its imports."""

    def __init__(self, command: Sequence[str], executables: Path) -> None:
        self._split, self._imports = split_python(command), executables / script_files.IMPORTS_FILE
        self._loading: asyncio.Task[None] | None = None
        self._template: Template | None = None
        self._is_given_up = False
        #: Why starting again is slower than it could be.
        self.warning = ""

    @property
    def warden_pid(self) -> int | None:
        return self._template.warden_pid if self._template else None

    def warm(self, context: Context, setup: ProcessSetup) -> None:
        """Begin to load the template in the background, if there can be one."""
        if self._template and self._template.ended.done():
            self._template = self._loading = None
        if self._loading or self._is_given_up or not self._imports.exists():
            return
        if self._split is None:
            self.give_up("only a command such as `python script.py` or `python -m name` is forked")
        else:
            self._loading = asyncio.create_task(self._load(context, setup, *self._split))

    async def learn_from(self, peer: Peer, context: Context, setup: ProcessSetup) -> None:
        """Load the template by the list of a host that has run the script."""
        with contextlib.suppress(Damaged):
            name = script_files.IMPORTS_FILE
            listed = await asyncio.to_thread(peers.fetch_executable, context, peer, name)
            atomic.write(self._imports, listed)
            self.warm(context, setup)
            await self.ready(context, setup, {})

    async def ready(
        self, context: Context, setup: ProcessSetup, variables: Mapping[str, str | None]
    ) -> Template | None:
        """The template, once it has loaded, if a worker with these variables may be its fork."""
        if self._loading:
            self.warm(context, setup)  # The template may have died since.
        if self._loading:
            await asyncio.wait([self._loading])
        for key, name in self._template.loaded.readers.items() if self._template else ():
            if key in variables and variables[key] != setup.environment.get(key):
                self.give_up(f"`import {name}` reads {key}, which Podyard sets for each worker")
        if self._is_given_up:
            await self.close()
        return self._template

    def give_up(self, why: str) -> None:
        self._is_given_up = True
        self.warning = f"recovery is slower, with a fresh process each time: {why}"

    async def close(self) -> None:
        if self._loading:
            self._loading.cancel()
            await asyncio.wait([self._loading])
        if self._template:
            await self._template.close()
        self._template = self._loading = None

    async def _load(
        self, context: Context, setup: ProcessSetup, python: list[str], words: list[str]
    ) -> None:
        environment = script_files.without_devices(setup.environment)
        environment[script_files.IMPORTS_VARIABLE] = str(self._imports)
        last_line = [""]
        try:
            async with asyncio.timeout(_LOADING_S):
                template = await Template.run(
                    lambda control: [*python, "-c", _START, control, *words],
                    ProcessSetup(setup.workdir, environment),
                    # What its imports print has been in the log once already.
                    lambda text, _: last_line.__setitem__(0, text[:300]),
                    LoadProgram(context, program=False),
                )
        except OSError as error:
            self.give_up(f"its imports could not be repeated: {error!r}")
            return
        if failure := template.loaded.failure:
            await template.close()
            self.give_up(f"its template {failure.detail}: {last_line[0]}")
            return
        self._template = template
        if why := template.loaded.left_out:
            self.warning = f"recovery is slower, since each start must import afresh: {why}"
