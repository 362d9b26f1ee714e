"""A job's `requirements`: reading the list and its files, and installing them with pip.

The environment lies on top of the one that Podyard runs in, so pip installs only what is missing.
"""

import importlib.metadata
import importlib.util
import os
import re
import shlex
import site
import subprocess
import sysconfig
import venv
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from podyard_proto.parsing import InvalidInput
from podyard_shared.documents import read_text

_INCLUDE = re.compile(r"(?:(-r|--requirement)|-c|--constraint)[\s=]*(.+)")
_EDITABLE = re.compile(r"(?:-e|--editable)[\s=]*")
_FIND_LINKS = re.compile(r"(?:-f|--find-links)[\s=]*(.+)")
_COMMENT = re.compile(r"(^|\s)#.*")
_MOST_FILES = 100


@dataclass
class RequirementList:
    """A job's requirements as lines for pip, with every `-r FILE` and `-c FILE` read in."""

    wanted: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    #: The files that were read.
    files: list[Path] = field(default_factory=list)

    @classmethod
    def read(cls, requirements: Iterable[str], workdir: Path) -> "RequirementList":
        """Raises `InvalidInput` for a file that cannot be read."""
        found = cls()
        found._add(requirements, workdir, workdir, found.wanted)
        return found

    @property
    def local_paths(self) -> list[str]:
        """The wheels and source folders that it names, relative to the job's folder."""
        paths = []
        for line in self.wanted:
            if links := _FIND_LINKS.fullmatch(line):
                line = links[1]
            path = re.split(r"\[|;|\s--", line.rpartition(" @ ")[2])[0].strip()
            if "://" not in path and (links or re.search(r"^\.|/|\.(whl|zip|tar\.gz)$", path)):
                paths.append(path.removeprefix("file:"))
        return paths

    def _add(self, lines: Iterable[str], folder: Path, workdir: Path, into: list[str]) -> None:
        for line in filter(None, (_COMMENT.sub("", line).strip() for line in lines)):
            if (include := _INCLUDE.fullmatch(line)) and "://" not in line:
                path = Path(os.path.normpath(folder / include[2].strip("\"'")))
                kind = self.wanted if include[1] else self.constraints
                self._add(self._lines_of(path), path.parent, workdir, kind)
            elif (links := _FIND_LINKS.fullmatch(line)) and (folder / links[1]).exists():
                # pip looks beside the file that says this, and will read these lines elsewhere.
                into.append(f"-f {shlex.quote(os.path.relpath(folder / links[1], workdir))}")
            else:
                # An editable package would point into one job's folder, which goes with that job.
                editable = _EDITABLE.match(line)
                into.append(line[editable.end() :] if editable else line)

    def _lines_of(self, path: Path) -> list[str]:
        self.files.append(path)
        if len(self.files) > _MOST_FILES:
            raise InvalidInput(f"requirements: {path.name} includes itself, or too many files")
        try:
            return read_text(path).replace("\\\n", "").split("\n")
        except InvalidInput as error:
            raise InvalidInput(f"requirements: {error}") from None


def host_sites() -> list[str]:
    """The folders of packages of the Python that Podyard runs in."""
    own = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return [folder for folder in (*own, *site.getsitepackages()) if os.path.isdir(folder)]


def versions_in(sites: Sequence[str]) -> dict[str, str]:
    """The version of each package in these folders. As in an import, the first folder counts."""
    found: dict[str, str] = {}
    for package in importlib.metadata.distributions(path=list(sites)):
        metadata = package.metadata
        try:
            found.setdefault(canonicalize_name(metadata["Name"]), str(Version(metadata["Version"])))
        except (InvalidVersion, KeyError, TypeError, AttributeError):
            continue  # What an interrupted install left, which pip passes over too.
    return found


def install(
    folder: Path, listed: RequirementList, pins: Sequence[str], *, keep_jax: bool
) -> list[str]:
    """Make `folder/venv`, within `pins`, and return the pins of all that it can import."""
    venv.create(folder / "venv", clear=True, symlinks=True)
    packages = sysconfig.get_path("purelib", "venv", {"base": str(folder / "venv")})
    lines = [f"import site; site.addsitedir({own!r})\n" for own in host_sites()]
    Path(packages, "podyard-host.pth").write_text("".join(lines))
    python = [str(folder / "venv" / "bin" / "python"), "-P", "-m"]
    if importlib.util.find_spec("pip") is None and subprocess.call([*python, "ensurepip"]):
        raise InvalidInput("this host's Python has no pip; install pip beside Podyard")

    jax = [f"{name}=={importlib.metadata.version(name)}" for name in ("jax", "jaxlib") if keep_jax]
    # The lines go in files, since an index's URL may hold a password.
    wanted, constraints = folder / "requirements.txt", folder / "constraints.txt"
    wanted.write_text("\n".join(listed.wanted), "utf-8-sig")
    constraints.write_text("\n".join([*listed.constraints, *jax, *pins]), "utf-8-sig")
    quiet = "--progress-bar=off", "--no-input", "--disable-pip-version-check"
    subprocess.check_call([*python, "pip", "install", *quiet, "-c", constraints, "-r", wanted])
    versions = versions_in([packages, *host_sites()])
    return [f"{name}=={version}" for name, version in sorted(versions.items())]
