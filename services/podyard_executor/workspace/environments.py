"""A job's `requirements`, installed once into an environment that later jobs share.

    python -m podyard_executor.workspace.environments FOLDER [--keep-jax] REQUIREMENT...

An environment lies on top of the one that Podyard runs in, so pip installs only what is missing.
Whoever uses one holds a shared lock on its folder, which keeps it from being dropped.
"""

import contextlib
import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import site
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Mapping, Sequence
from pathlib import Path

from podyard_executor.workspace.eviction import evict
from podyard_proto.job import JobSpec

#: How many environments a host keeps, apart from older ones that are still in use.
KEPT = 16
_KEEP_JAX = "--keep-jax"


class Environment:
    """The virtual environment for one job's `requirements`, which may not be installed yet."""

    def __init__(self, root: Path, user: str, spec: JobSpec, workdir: Path) -> None:
        """May block. Call `close` once no process uses it."""
        self._spec = spec
        self.folder = root / _key(user, spec, workdir)
        self.python = str(_python(self.folder))
        self._lock = _hold(self.folder)

    @property
    def installer(self) -> list[str] | None:
        """The command that installs it, to be run in the job's folder; `None` if it is ready."""
        if (self.folder / "ready").exists():
            return None
        # A program runs inside Podyard's worker, which must keep the JAX that the host has.
        options = [_KEEP_JAX] if self._spec.program else []
        module = "podyard_executor.workspace.environments"
        where = str(self.folder)
        return [sys.executable, "-P", "-m", module, where, *options, *self._spec.requirements]

    def activate(self, variables: Mapping[str, str]) -> dict[str, str]:
        """The environment variables with this environment activated."""
        commands = Path(self.python).parent
        path = os.pathsep.join([str(commands), variables.get("PATH", os.defpath)])
        return {**variables, "PATH": path, "VIRTUAL_ENV": str(commands.parent)}

    def close(self) -> None:
        os.close(self._lock)


def _python(folder: Path) -> Path:
    return folder / "venv" / "bin" / "python"


def _own_sites() -> list[str]:
    """The folders of packages of the Python that Podyard runs in."""
    own = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return [folder for folder in (*own, *site.getsitepackages()) if os.path.isdir(folder)]


def _key(user: str, spec: JobSpec, workdir: Path) -> str:
    """A hash of all that decides what gets installed.

    The user is part of it, because installing runs code, so users must not share an environment.
    """
    beneath = sorted(str(path) for own in _own_sites() for path in Path(own).glob("*.dist-info"))
    options = sorted(item for item in spec.env.items() if item[0].startswith("PIP_"))
    facts = user, sorted(set(spec.requirements)), spec.program is None, options
    digest = hashlib.sha256(repr((facts, sys.executable, sys.version, beneath)).encode())
    for requirement in sorted(set(spec.requirements)):
        path = workdir / requirement.partition("[")[0]
        if requirement.startswith((".", "/")) or requirement.endswith((".whl", ".tar.gz")):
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


def install(folder: Path, requirements: Sequence[str], *, keep_jax: bool) -> int:
    """Install the environment, and return pip's exit code. An interrupted install starts over."""
    with (folder / "installing").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (folder / "ready").exists():
            return 0
        trim(folder.parent)
        venv.create(folder / "venv", clear=True, symlinks=True)
        packages = sysconfig.get_path("purelib", "venv", {"base": str(folder / "venv")})
        lines = [f"import site; site.addsitedir({own!r})\n" for own in _own_sites()]
        Path(packages, "podyard-host.pth").write_text("".join(lines))
        python = [str(_python(folder)), "-P", "-m"]
        if importlib.util.find_spec("pip") is None and subprocess.call([*python, "ensurepip"]):
            print(
                "ERROR: this host's Python has no pip; install pip beside Podyard", file=sys.stderr
            )
            return 1
        pins = [f"{n}=={importlib.metadata.version(n)}\n" for n in ("jax", "jaxlib") if keep_jax]
        (folder / "pins.txt").write_text("".join(pins))
        quiet = "--progress-bar=off", "--no-input", "--disable-pip-version-check"
        pip = *python, "pip", "install", *quiet, "--constraint", str(folder / "pins.txt")
        if (code := subprocess.call([*pip, "--", *requirements])) == 0:
            (folder / "ready").touch()
        return code


if __name__ == "__main__":
    wanted = [word for word in sys.argv[2:] if word != _KEEP_JAX]
    sys.exit(install(Path(sys.argv[1]), wanted, keep_jax=_KEEP_JAX in sys.argv))
