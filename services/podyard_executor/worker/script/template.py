"""The template of a `python script.py` or `python -m` command.

It runs in the command's own Python, and imports the installed modules that the script imported last
time. The job's own modules are left to each fork, as they may do anything. A fork then runs the
script as Python itself would.

An import that starts a thread or opens the JAX backend cannot be undone, so the template then
starts again without that package. And an import may read the environment: the template gives it
what the script had set by then, and a fork checks that the script has set the same again.
"""

import builtins
import importlib
import importlib.machinery
import importlib.util
import json
import os
import runpy
import signal
import socket
import sys
import sysconfig
import time
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

from podyard_executor.common import script_files
from podyard_executor.common.protocol import Launch, Loaded, Started, WorkerEnded
from podyard_executor.processes import forking
from podyard_executor.worker.reporting.channel import Channel
from podyard_proto.hosts import Exit

#: After this many packages have been left out, the template stops at the next unsafe one.
_MOST_LEFT_OUT = 3
_STATE_VARIABLE = "PODYARD_LEFT_OUT"
#: JAX reads these as it is imported, but can be told of them later.
JAX_OPTIONS = {"JAX_PLATFORMS": str, "JAX_NUM_CPU_DEVICES": int, "JAX_COMPILATION_CACHE_DIR": str}

#: Podyard may be installed as a link to its source.
_OWN_FOLDERS = sysconfig.get_path("stdlib"), str(Path(__file__).parents[2])

Variables = dict[str, str | None]


class _Unsafe(Exception):
    """An import did what a fork would break. The arguments are its name, and what it did."""


class Preloader:
    """Repeats a script's imports, and notes what they read of the environment."""

    def __init__(self, left_out: Mapping[str, str]) -> None:
        self._left_out = left_out
        #: For each variable that was read, the first import that did.
        self.readers: dict[str, str] = {}
        #: For each package, the variables of the script's own that its import read.
        self.assumed: dict[str, Variables] = {}
        #: What the variables that are set in the script's stead were before.
        self._before: Variables = {}
        #: Those of `JAX_OPTIONS` that the script sets itself, and then those that JAX's import saw.
        self._own_options: Variables = {}
        self.jax_options: Variables = {}
        self._read: set[str] = set()

    def run(self, entries: list[tuple[str, str, Variables]]) -> None:
        """Raises `_Unsafe`."""
        wanted: Variables = {}
        usual = type(os.environ)
        os.environ.__class__ = _watching(usual, self._read)
        try:
            for name, origin, changes in entries:
                wanted |= changes
                if name in self._left_out and len(self._left_out) > _MOST_LEFT_OUT:
                    break
                is_left_out = name.partition(".")[0] in {
                    n.partition(".")[0] for n in self._left_out
                }
                if name not in sys.modules and not is_left_out and _is_installed(origin):
                    self._set_as_the_script_did(wanted)
                    wanted = {}
                    self._import(name, origin)
        finally:
            os.environ.__class__ = usual
        _update_environment(self._before)

    def _set_as_the_script_did(self, wanted: Variables) -> None:
        for key, value in wanted.items():
            if key in JAX_OPTIONS:
                # The template must keep its own, which hide the chips.
                self._own_options[key] = value
            elif os.environ.get(key) != value:
                self._before.setdefault(key, os.environ.get(key))
                _update_environment({key: value})

    def _import(self, name: str, origin: str) -> None:
        borrowed: Variables = {key: os.environ.get(key) for key in self._before}
        known = set(sys.modules)
        self._read.clear()
        try:
            spec = importlib.util.find_spec(name)
            # The script may have changed `sys.path`. A peer's list has that host's folders.
            if spec and spec.origin and _tail(spec.origin) == _tail(origin):
                importlib.import_module(name)
        except (Exception, SystemExit):
            pass  # The script will meet the same error, or has prepared for it in some way.
        read = set(self._read)
        if "jax" in sys.modules.keys() - known:
            self.jax_options = dict(self._own_options)
            self.assumed.setdefault(name.partition(".")[0], {}).update(self.jax_options)
        for key in read:
            self.readers.setdefault(key, name)
        if assumed := {key: value for key, value in borrowed.items() if key in read}:
            self.assumed.setdefault(name.partition(".")[0], {}).update(assumed)
        for key, value in borrowed.items():
            if os.environ.get(key) != value:
                raise _Unsafe(name, f"changes {key}, which the script sets (set it under [env])")
        for added in sys.modules.keys() - known:
            file = getattr(sys.modules[added], "__dict__", {}).get("__file__")
            if file and file.startswith(os.getcwd() + os.sep) and not _is_installed(file):
                raise _Unsafe(name, f"imports the job's own module {added}")
        if "jax" in sys.modules and _backend_is_open():
            raise _Unsafe(name, "opens the JAX backend")
        if threads := forking.other_threads():
            raise _Unsafe(name, f"starts a thread ({threads})")


def _watching(usual: Any, read: set[str]) -> Any:
    """A class for `os.environ` that notes which variables are asked for by name."""
    listed: list[str] = []

    class Watching(usual):  # type: ignore[misc]
        def __iter__(self) -> Iterator[str]:
            listed[:] = reversed(keys := list(super().__iter__()))
            return iter(keys)

        def __getitem__(self, key: str) -> Any:
            if listed and listed[-1] == key:
                listed.pop()  # The whole environment is being copied.
            else:
                read.add(key)
            return super().__getitem__(key)

    return Watching


def _is_installed(file: str) -> bool:
    """Whether a module is Python's, Podyard's or a package's, and not one of the job's own."""
    return "-packages/" in file or file.startswith(_OWN_FOLDERS)


def _tail(file: str) -> str:
    return file.rpartition("-packages/")[2]


def _backend_is_open() -> bool:
    from podyard_executor.worker.devices import jax_internals

    return jax_internals.backend_is_open()


def _update_environment(changes: Mapping[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def main() -> None:
    """Takes the descriptor of a socket to the executor, and then the words after `python`."""
    control, words = socket.socket(fileno=int(sys.argv[1])), sys.argv[2:]
    channel = Channel(control)
    sys.argv = ["-m", *words[2:]] if words[0] == "-m" else words
    if not sys.flags.safe_path:
        sys.path.insert(
            0, os.getcwd() if words[0] == "-m" else str(Path(words[0]).resolve().parent)
        )
    left_out = json.loads(os.environ.pop(_STATE_VARIABLE, "{}"))
    imports = Path(os.environ.pop(script_files.IMPORTS_VARIABLE))
    preloader = Preloader(left_out)
    environment = dict(os.environ)
    try:
        preloader.run(json.loads(imports.read_text()))
    except _Unsafe as unsafe:
        name, what = unsafe.args
        state = {_STATE_VARIABLE: json.dumps(left_out | {name: what})}
        state[script_files.IMPORTS_VARIABLE] = str(imports)
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment | state)
    next(channel.orders())
    why = "; ".join(f"`import {name}` {what}" for name, what in left_out.items())
    readers = {key: name for key, name in preloader.readers.items() if key not in JAX_OPTIONS}
    channel.send(Loaded(left_out=why, readers=readers))
    offsets = forking.file_offsets()
    on_sigterm = signal.signal(
        signal.SIGTERM, lambda *_: None
    )  # Only the executor ends a template.

    connection = forking.serve(control)
    connection.set_inheritable(False)
    signal.signal(signal.SIGTERM, on_sigterm or signal.SIG_DFL)
    channel = Channel(connection)
    channel.send(Started(os.getpid()))
    if not isinstance(launch := next(channel.orders(), None), Launch):
        os._exit(1)
    forking.rewind(offsets)
    _enter_generation(launch.environment, preloader.jax_options)
    _check_assumptions(preloader.assumed, channel)
    _run(words)


def _enter_generation(changes: Variables, own_options: Variables) -> None:
    _update_environment(changes)
    if jax := sys.modules.get("jax"):
        for name, kind in JAX_OPTIONS.items():
            value = own_options.get(name, os.environ.get(name))
            if name.lower() in jax.config.values and (value or name == "JAX_PLATFORMS"):
                jax.config.update(name.lower(), kind(value) if value else None)
    # Otherwise every start would draw the same "random" numbers. Python's own does this itself.
    if generators := sys.modules.get("numpy.random"):
        generators.seed()


def _check_assumptions(assumed: dict[str, Variables], channel: Channel) -> None:
    """Have the script's import of each of these packages check what its template assumed."""
    usual = builtins.__import__

    def check_and_import(name: str, *more: Any, **named: Any) -> Any:
        package = name.partition(".")[0]
        for key, value in assumed.pop(package, {}).items():
            if os.environ.get(key) != value:
                _refuse(channel, f"`import {package}` reads {key}, which the script varies")
        return usual(name, *more, **named)

    if any(assumed.values()):
        builtins.__import__ = check_and_import


def _refuse(channel: Channel, why: str) -> NoReturn:
    """Have the executor start the command afresh."""
    channel.send(WorkerEnded(Exit("fatal", why, time.time())))
    os._exit(1)


def _run(words: list[str]) -> None:
    """Run the script as `__main__`. Whatever it raises ends the process in Python's usual way."""
    if words[0] == "-m":
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        return
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = path = os.path.abspath(words[0])
    module.__loader__ = importlib.machinery.SourceFileLoader("__main__", path)
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(module))
