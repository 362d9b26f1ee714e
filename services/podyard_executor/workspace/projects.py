"""A job's own project: its `pyproject.toml` and `uv.lock`, installed with uv.

The environment holds what the lock says and none of the host's packages, except Podyard itself: a
worker must be the same release as its executor. The project's own code differs from job to job, so
the environment finds it in each job's folder.
"""

import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import uv
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from podyard_executor.workspace.requirements import versions_in
from podyard_proto.parsing import InvalidInput

NEEDED_FILES = ("pyproject.toml", "uv.lock")
#: Tells a process of the job where the project's code is.
FOLDER_VARIABLE = "PODYARD_PROJECT_DIR"

#: All that `podyard.report` and the manager import, besides the script's own JAX and Orbax.
_SCRIPTS_NEED = ("msgspec", "psutil", "tensorboardx", "xxhash")

_PODYARD_PACKAGES = (
    "podyard",
    "podyard_proto",
    "podyard_shared",
    "podyard_scheduler",
    "podyard_layout",
    "podyard_membership",
    "podyard_executor",
)


@dataclass
class Lock:
    """What Podyard needs to know of a `uv.lock`."""

    #: There may be several, for different Pythons or platforms.
    jax_versions: list[Version] = field(default_factory=list)
    #: The folder of each package that is used where it lies, such as the project itself.
    editable: dict[str, str] = field(default_factory=dict)
    #: The wheels and folders that are copied into the environment.
    local_paths: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, workdir: Path) -> "Lock":
        """A lock that cannot be read counts as empty, and uv later says what is wrong with it."""
        lock = cls()
        try:
            for package in tomllib.loads((workdir / "uv.lock").read_text("utf-8"))["package"]:
                name, source = str(package["name"]), package["source"]
                if name == "jax" and "version" in package:
                    lock.jax_versions.append(Version(package["version"]))
                if "editable" in source:
                    lock.editable[name] = str(source["editable"])
                lock.local_paths += [str(source[k]) for k in ("path", "directory") if k in source]
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            return cls()
        return lock

    @property
    def deciding_paths(self) -> list[str]:
        """The files and folders whose content decides what gets installed."""
        members = [os.path.join(folder, "pyproject.toml") for folder in self.editable.values()]
        return [*NEEDED_FILES, ".python-version", "uv.toml", *members, *self.local_paths]


def podyard_needs() -> list[Requirement]:
    """The packages that Podyard imports, without its extras, and without uv."""
    needs = map(Requirement, importlib.metadata.requires("podyard") or ())
    return [need for need in needs if "extra" not in str(need.marker) and need.name != "uv"]


def podyard_folders() -> list[Path]:
    """Where this installation of Podyard has its packages and its metadata."""
    specs = map(importlib.util.find_spec, _PODYARD_PACKAGES)
    folders = [Path(spec.origin).parent for spec in specs if spec and spec.origin]
    site = Path(str(importlib.metadata.distribution("podyard").locate_file("")))
    return [*folders, *site.glob("podyard-*.dist-info")]


def jax_refusal(versions: Sequence[Version]) -> str:
    """Why a program can run with none of these versions of JAX; empty if it can, or has none."""
    supported = next(need.specifier for need in podyard_needs() if need.name == "jax")
    if not versions or any(supported.contains(version, prereleases=True) for version in versions):
        return ""
    bounds = ",".join(sorted(map(str, supported), reverse=True))
    return (
        f"uv.lock has JAX {' and '.join(map(str, versions))}, and a program needs one that Podyard "
        f'supports: {bounds}. Run `uv add "jax{bounds}"`, or make the job a command, which may '
        "have any"
    )


def install(folder: Path, workdir: Path, pins: Sequence[str], *, is_program: bool) -> list[str]:
    """Make `folder/venv`, and return the pins of what the lock leaves open.

    Those are the Python, which comes first, and any packages that were added for Podyard.
    """
    lock, venv = Lock.read(workdir), folder / "venv"
    if is_program and (refusal := jax_refusal(lock.jax_versions)):
        raise InvalidInput(refusal)
    _configure_uv(venv)
    # A lock that does not match pyproject.toml is an error, unless the job tells uv not to look.
    checked = [] if os.environ.get("UV_FROZEN") else ["--locked"]
    same_python = ["--python", pins[0].removeprefix("python==")] if pins else []
    _uv("sync", "--project", workdir, *checked, *same_python)

    python = venv / "bin" / "python"
    asked = "import platform, site; print(platform.python_version(), site.getsitepackages()[0])"
    version, site = subprocess.check_output([python, "-Ic", asked], text=True).strip().split(" ", 1)
    locked = versions_in([site])
    refusal = _python_refusal(version)
    refusal = refusal or jax_refusal([Version(locked["jax"])] if "jax" in locked else [])
    if is_program and refusal:
        raise InvalidInput(refusal)
    if pins[1:]:
        _uv("pip", "install", "--python", python, "--no-deps", *pins[1:])
    elif not pins and (is_program or ("jax" in locked and not refusal)):
        _add_what_podyard_needs(folder, locked, podyard_needs(), is_program=is_program)
    elif not pins and "jax" in locked and not _python_refusal(version):
        needs = [need for need in podyard_needs() if need.name in _SCRIPTS_NEED]
        _add_what_podyard_needs(folder, locked, needs, is_program=False)
    _find_code_in_each_job(Path(site), workdir, lock)
    if not _python_refusal(version):
        _link_podyard(folder, Path(site))
    added = sorted(versions_in([site]).items() - locked.items())
    return [f"python=={version}", *(f"{name}=={number}" for name, number in added)]


def _configure_uv(venv: Path) -> None:
    os.environ["UV_PROJECT_ENVIRONMENT"] = str(venv)
    os.environ.pop("VIRTUAL_ENV", None)
    if not os.access(Path.home(), os.W_OK):  # A system user often has no home.
        for name in ("XDG_CACHE_HOME", "XDG_DATA_HOME"):
            os.environ.setdefault(name, str(venv.parents[2] / "uv" / name.lower()))


def _uv(*words: str | Path) -> None:
    subprocess.check_call([uv.find_uv_bin(), "--no-progress", "--color=never", *words])


def _python_refusal(version: str) -> str:
    supported = SpecifierSet(importlib.metadata.metadata("podyard")["Requires-Python"])
    if supported.contains(version, prereleases=True):
        return ""
    return (
        f"the project has Python {version}, and a program needs one that Podyard supports: "
        f"{supported}. Run `uv python pin`, or make the job a command, which may have any"
    )


def _add_what_podyard_needs(
    folder: Path, locked: dict[str, str], wanted: Sequence[Requirement], *, is_program: bool
) -> None:
    """Install what Podyard imports and the lock lacks. No locked version is changed.

    A program cannot run without. A command may never import Podyard, so it goes on either way.
    """
    needs = [n for n in wanted if is_program or canonicalize_name(n.name) not in locked]
    kept = folder / "locked.txt"
    kept.write_text("".join(f"{name}=={version}\n" for name, version in locked.items()))
    try:
        python = folder / "venv" / "bin" / "python"
        _uv("pip", "install", "--python", python, "--constraints", kept, *map(str, needs))
    except subprocess.CalledProcessError:
        failure = "the packages that Podyard needs cannot be installed beside those of uv.lock"
        if is_program:
            raise InvalidInput(failure) from None
        print(f"podyard: {failure}, so `import podyard` may fail", file=sys.stderr)


def _find_code_in_each_job(site: Path, workdir: Path, lock: Lock) -> None:
    """Replace the editable packages' paths into this job's folder with paths into any job's."""
    inside: list[str] = []
    for name, source in lock.editable.items():
        for package in importlib.metadata.distributions(name=name, path=[str(site)]):
            hooks = [site / file for file in package.files or () if file.suffix == ".pth"]
            lines = (line for hook in hooks for line in hook.read_text().splitlines())
            # setuptools names no folder for a package that lies at the top of its project.
            paths = list(filter(os.path.isabs, lines)) or [str(workdir / source)]
            inside += [os.path.relpath(os.path.realpath(p), workdir.resolve()) for p in paths]
            for hook in hooks:
                hook.unlink()
    top = f"os.environ.get({FOLDER_VARIABLE!r}, '.')"
    paths_of_job = (f"os.path.abspath(os.path.join({top}, {path!a}))" for path in inside)
    hook_lines = (f"import os, sys; sys.path.append({path})\n" for path in paths_of_job)
    (site / "podyard-project.pth").write_text("".join(hook_lines))


def _link_podyard(folder: Path, site: Path) -> None:
    # Ranks must compile the same text, and JAX is told to leave out paths up to `site-packages`.
    links = folder / "venv" / "podyard" / "site-packages"
    links.mkdir(parents=True)
    for target in podyard_folders():
        (links / target.name).symlink_to(target)
    (site / "podyard-host.pth").write_text(f"import sys; sys.path.insert(0, {str(links)!a})\n")
