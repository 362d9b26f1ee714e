"""The environment of a job's `requirements` or `project`, installed once and shared by later jobs.

    python -m podyard_executor.workspace.environments FOLDER RECIPE

installs one, in a child of the executor. Whoever uses an environment holds a shared lock on its
folder, which keeps it from being dropped.
"""

import contextlib
import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import msgspec

from podyard_executor.workspace import projects, requirements
from podyard_executor.workspace.eviction import evict
from podyard_executor.workspace.requirements import RequirementList
from podyard_proto.base import Value
from podyard_proto.job import JobSpec
from podyard_proto.parsing import InvalidInput
from podyard_shared import atomic

#: How many environments a host keeps, apart from older ones that are still in use.
KEPT = 16
#: The file that marks an environment as whole, and lists its pins.
_READY = "pins"


class Recipe(Value, frozen=True):
    """What the installer is to install: `requirements`, or if there are none, the project."""

    requirements: tuple[str, ...]
    is_program: bool
    #: The versions that the gang has settled on. With none, the installer chooses.
    pins: tuple[str, ...]


class Environment:
    """The virtual environment of one job, which may not be installed yet."""

    def __init__(self, root: Path, user: str, spec: JobSpec, workdir: Path) -> None:
        """May block, and raises `InvalidInput`. Call `close` once no process uses it."""
        self._spec, self._workdir = spec, workdir
        self._key = _key(user, spec, workdir)
        self._wanted: tuple[str, ...] = ()
        self.folder = root / self._key
        self._lock = _hold(self.folder)

    @property
    def python(self) -> str:
        return str(self.folder / "venv" / "bin" / "python")

    @property
    def name(self) -> str:
        """What to call it in a message."""
        return "the project" if self._spec.project else "the requirements"

    @property
    def pins(self) -> tuple[str, ...]:
        """The versions that it was installed with, as NAME==VERSION; none until it is ready."""
        try:
            return tuple((self.folder / _READY).read_text().split())
        except FileNotFoundError:
            return ()

    def require(self, pins: tuple[str, ...]) -> None:
        """Ask for these versions. A host that has chosen others before keeps both. May block."""
        self._wanted = pins
        if pins and self.pins not in ((), pins):
            suffix = hashlib.sha256(repr(pins).encode()).hexdigest()[:12]
            self.folder = self.folder.with_name(f"{self._key}-{suffix}")
            held, self._lock = self._lock, _hold(self.folder)
            os.close(held)

    @property
    def installer(self) -> list[str] | None:
        """The command that installs it, to be run in the job's folder; `None` if it is ready."""
        if _is_ready(self.folder):
            return None
        recipe = Recipe(self._spec.all_requirements, self._spec.program is not None, self._wanted)
        module = "podyard_executor.workspace.environments"
        words = str(self.folder), msgspec.json.encode(recipe).decode()
        return [sys.executable, "-P", "-m", module, *words]

    def activate(self, variables: Mapping[str, str]) -> dict[str, str]:
        """The environment variables with this environment activated."""
        venv = self.folder / "venv"
        path = os.pathsep.join([str(venv / "bin"), variables.get("PATH", os.defpath)])
        active = {**variables, "PATH": path, "VIRTUAL_ENV": str(venv)}
        if self._spec.project:
            active[projects.FOLDER_VARIABLE] = str(self._workdir)
            # A command may be `uv run`, which is to use this environment and leave it as it is.
            active |= {"UV_PROJECT_ENVIRONMENT": str(venv), "UV_NO_SYNC": "1"}
        return active

    def close(self) -> None:
        os.close(self._lock)


def _is_ready(folder: Path) -> bool:
    """Whether it is installed, and the Python that it was made from is still there."""
    return (folder / _READY).exists() and (folder / "venv" / "bin" / "python").exists()


def _key(user: str, spec: JobSpec, workdir: Path) -> str:
    """A hash of all that decides what gets installed.

    The user is part of it, because installing runs code, so users must not share an environment.
    """
    facts: list[object] = [user, spec.program is None]
    facts += sorted(item for item in spec.env.items() if item[0].startswith(("PIP_", "UV_")))
    if spec.project:
        paths = projects.Lock.read(workdir).deciding_paths
        facts += [projects.podyard_folders(), list(map(str, projects.podyard_needs()))]
    else:
        listed = RequirementList.read(spec.all_requirements, workdir)
        paths = listed.local_paths
        sites = map(Path, requirements.host_sites())
        beneath = sorted(str(path) for site in sites for path in site.glob("*.dist-info"))
        facts += [sorted(set(listed.wanted)), listed.constraints, sys.executable, sys.version]
        facts += beneath
    digest = hashlib.sha256(repr(facts).encode())
    for path in (workdir / name for name in sorted(set(paths))):
        for file in filter(os.path.isfile, [path, *sorted(path.rglob("*"))]):
            with file.open("rb") as content:
                digest.update(os.fsencode(file.relative_to(path)))
                digest.update(hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()[:24]


def _hold(folder: Path) -> int:
    """Make the folder if need be, and return a descriptor that holds a shared lock on it."""
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as undo:
            undo.callback(os.close, fd := os.open(folder, os.O_RDONLY))
            fcntl.flock(fd, fcntl.LOCK_SH)
            if os.path.samestat(os.fstat(fd), folder.stat()):  # Else it was dropped meanwhile.
                os.utime(folder)
                undo.pop_all()
                return fd


def trim(root: Path) -> None:
    """Evict the least recently used environments, except those that a job holds."""
    with contextlib.suppress(FileNotFoundError):
        for folder in sorted(root.iterdir(), key=os.path.getmtime)[:-KEPT]:
            fd = os.open(folder, os.O_RDONLY)
            try:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    evict(folder)
            finally:
                os.close(fd)


def install(folder: Path, recipe: Recipe) -> None:
    """Install the environment for the job in the current folder. One cut short starts over."""
    with (folder / "installing").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if _is_ready(folder):
            return
        trim(folder.parent)
        (folder / _READY).unlink(missing_ok=True)
        shutil.rmtree(folder / "venv", ignore_errors=True)
        if recipe.requirements:
            listed = RequirementList.read(recipe.requirements, Path.cwd())
            # A program runs inside Podyard's worker, which must keep the JAX that the host has.
            chosen = requirements.install(folder, listed, recipe.pins, keep_jax=recipe.is_program)
        else:
            chosen = projects.install(folder, Path.cwd(), recipe.pins, is_program=recipe.is_program)
        atomic.write(folder / _READY, "\n".join(recipe.pins or chosen).encode())


if __name__ == "__main__":
    try:
        install(Path(sys.argv[1]), msgspec.json.decode(sys.argv[2], type=Recipe))
    except subprocess.CalledProcessError:
        sys.exit(1)  # pip or uv has said why.
    except (InvalidInput, OSError) as error:
        sys.exit(str(error))
