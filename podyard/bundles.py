"""A bundle is a job's folder as a gzipped tar of plain files, named by its SHA-256.

The same files always give the same bytes, whoever packs them and whenever.
"""

import gzip
import hashlib
import io
import os
import re
import stat
import subprocess
import tarfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from podyard_proto import limits
from podyard_proto.parsing import InvalidInput

#: In each folder, later files overrule earlier ones.
IGNORE_FILES = (".gitignore", ".podyardignore")
NEVER_SHIPPED = frozenset({".git", "__pycache__", ".ipynb_checkpoints", ".DS_Store"})
#: Matching a pattern can take the length of a name to the power of its wildcards.
_MOST_WILDCARDS = 6
_GIT_TIMEOUT_S = 60


class ShippedFile(NamedTuple):
    """One file to ship. While a folder's files compare equal, its bundle is the same."""

    name: str
    size: int
    executable: bool
    changed_ns: int


class Bundle(NamedTuple):
    """A packed folder, and the SHA-256 that names it."""

    digest: str
    data: bytes


class _IgnoreFile(NamedTuple):
    """The patterns of one ignore file. They are relative to its folder."""

    path: Path
    patterns: GitIgnoreSpec

    def verdict(self, path: Path, is_folder: bool) -> bool | None:
        """Whether it ignores `path`; `None` if no pattern matches."""
        name = path.relative_to(self.path.parent).as_posix() + ("/" if is_folder else "")
        return self.patterns.check_file(name).include


class _Rules(NamedTuple):
    """What decides whether the entries of one folder are shipped."""

    #: Later files overrule earlier ones.
    files: tuple[_IgnoreFile, ...] = ()
    #: What git tracks, and the folders on the way there. A `.gitignore` has no say over these.
    tracked: frozenset[Path] = frozenset()
    #: Whether the folder is ignored itself, and was entered only for its tracked files.
    only_tracked: bool = False

    @classmethod
    def at_top(cls, folder: Path) -> "_Rules":
        return cls((*_inherited_files(folder), *_ignore_files(folder)), _tracked(folder))

    def inside(self, folder: Path) -> "_Rules":
        """The rules for a subfolder that is entered. It may be a repository of its own."""
        tracked = self.tracked | _tracked(folder) if (folder / ".git").exists() else self.tracked
        return _Rules((*self.files, *_ignore_files(folder)), tracked, self._matches(folder, True))

    def ignores(self, path: Path, is_folder: bool) -> bool:
        if path in self.tracked:
            own = tuple(file for file in self.files if file.path.name != ".gitignore")
            return _Rules(own)._matches(path, is_folder)
        return self._matches(path, is_folder)

    def _matches(self, path: Path, is_folder: bool) -> bool:
        for file in reversed(self.files):
            if (verdict := file.verdict(path, is_folder)) is not None:
                # Git lets no `!` bring back a file of an ignored folder.
                return verdict or (self.only_tracked and file.path.name == ".gitignore")
        return self.only_tracked


def scan(folder: Path, leave_out: Collection[Path] = ()) -> tuple[ShippedFile, ...]:
    """The files to ship. Links are followed; sockets, devices and virtual environments are not."""
    if not folder.is_dir():
        raise InvalidInput(f"workdir: {folder} is not a folder")
    files: list[ShippedFile] = []
    total = folders = 0
    try:
        for path, info in _walk(folder, _Rules.at_top(folder), {folder.resolve(), *leave_out}):
            if stat.S_ISDIR(info.st_mode):
                # A few links can lead to the same folders in countless ways.
                if (folders := folders + 1) > limits.BUNDLE_FILES:
                    raise _too_large(folder, files, f"{limits.BUNDLE_FILES:,} folders")
                continue
            name = path.relative_to(folder).as_posix()
            files.append(
                ShippedFile(name, info.st_size, bool(info.st_mode & 0o100), info.st_ctime_ns)
            )
            total += info.st_size
            if len(files) > limits.BUNDLE_FILES:
                counts = [file._replace(size=1) for file in files]
                raise _too_large(folder, counts, f"{limits.BUNDLE_FILES:,} files")
            if total > limits.BUNDLE_UNPACKED_BYTES:
                raise _too_large(folder, files, _mib(limits.BUNDLE_UNPACKED_BYTES))
    except OSError as error:
        raise InvalidInput(f"cannot read {error.filename}: {error.strerror}") from None
    return tuple(files)


def ignored_among(folder: Path, names: Iterable[str]) -> list[str]:
    """Those of these relative paths that exist in the folder, but that an ignore file drops."""
    present = [
        name
        for name in dict.fromkeys(map(os.path.normpath, names))
        if not name.startswith(("/", "..")) and os.path.exists(folder / name)
    ]
    top = _Rules.at_top(folder) if present else _Rules()

    def is_ignored(name: str) -> bool:
        path, rules = folder, top
        for part in Path(name).parts:
            path /= part
            if rules.ignores(path, path.is_dir()):
                return True
            rules = rules.inside(path)
        return False

    return list(filter(is_ignored, present))


def pack(folder: Path, files: Sequence[ShippedFile]) -> Bundle:
    buffer = io.BytesIO()
    with (
        gzip.GzipFile(fileobj=buffer, mode="wb", compresslevel=3, mtime=0) as zipped,
        tarfile.open(fileobj=zipped, mode="w") as archive,
    ):
        for file in files:
            member = tarfile.TarInfo(file.name)
            member.size = file.size
            member.mode = 0o755 if file.executable else 0o644
            try:
                with (folder / file.name).open("rb") as content:
                    archive.addfile(member, content)
            except OSError as error:
                cause = error.strerror or "it changed while it was read"
                raise InvalidInput(f"cannot read {folder / file.name}: {cause}") from None
            if buffer.tell() > limits.BUNDLE_BYTES:
                break
    data = buffer.getvalue()
    if len(data) > limits.BUNDLE_BYTES:
        raise _too_large(folder, files, f"{_mib(limits.BUNDLE_BYTES)} compressed")
    return Bundle(hashlib.sha256(data).hexdigest(), data)


def _walk(folder: Path, rules: _Rules, skip: set[Path]) -> Iterator[tuple[Path, os.stat_result]]:
    """Each file and folder that is not ignored. `skip` gains those entered, to end cycles."""
    for path in sorted(folder.iterdir()):
        if path.name in NEVER_SHIPPED:
            continue
        try:
            info = path.stat()
        except OSError:
            if path.is_symlink() or not os.path.lexists(path):
                continue  # A dangling link, or a file that has just gone.
            raise
        if rules.ignores(path, stat.S_ISDIR(info.st_mode)):
            continue
        if stat.S_ISREG(info.st_mode):
            yield path, info
        elif stat.S_ISDIR(info.st_mode) and path.resolve() not in skip and not _is_venv(path):
            yield path, info
            yield from _walk(path, rules.inside(path), skip | {path.resolve()})


def _is_venv(folder: Path) -> bool:
    return (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()


def _ignore_files(folder: Path) -> list[_IgnoreFile]:
    files = []
    for path in (folder / name for name in IGNORE_FILES):
        if path.is_file():
            lines = path.read_text("utf-8-sig", errors="replace").splitlines()
            try:
                files.append(_IgnoreFile(path, GitIgnoreSpec.from_lines(map(_checked, lines))))
            except ValueError as error:
                raise InvalidInput(f"{path}: {error}") from None
    return files


def _checked(pattern: str) -> str:
    if pattern.startswith("#"):
        return pattern
    pattern = re.sub(r"\*{3,}", "**", pattern)  # A longer run of stars matches no more.
    if any(len(re.findall(r"\*+", part)) > _MOST_WILDCARDS for part in pattern.split("/")):
        raise ValueError(f"{pattern[:80]!r} has more than {_MOST_WILDCARDS} wildcards in one name")
    return pattern


def _inherited_files(folder: Path) -> list[_IgnoreFile]:
    """The ignore files of the repository around the folder, unless they ignore all of it."""
    files: list[_IgnoreFile] = []
    for above in (folder, *folder.parents):
        if above != folder:
            files = _ignore_files(above) + files
        if (above / ".git").exists():
            return [file for file in files if not file.verdict(folder, True)]
    return []


def _tracked(folder: Path) -> frozenset[Path]:
    """What git tracks under the folder, and the folders between. Without git, nothing."""
    try:
        listed = subprocess.run(
            ["git", "ls-files", "-z"],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_TIMEOUT_S,
        ).stdout
    except FileNotFoundError:
        return frozenset()
    except subprocess.TimeoutExpired:
        raise InvalidInput(f"git did not list the files of {folder} in time") from None
    names = {Path(os.fsdecode(name)) for name in listed.split(b"\0") if name}
    names |= {above for name in names for above in name.parents}
    return frozenset(folder / name for name in names)


def _too_large(folder: Path, files: Sequence[ShippedFile], limit: str) -> InvalidInput:
    sizes = Counter[str]()
    for file in files:
        sizes[file.name.partition("/")[0]] += file.size
    largest = ", ".join(name for name, _ in sizes.most_common(3))
    return InvalidInput(
        f"workdir {folder} is too large to ship: the limit is {limit}. Most of it is in {largest}. "
        "List what the job does not need in .gitignore or .podyardignore; "
        "only the latter leaves out files that git tracks"
    )


def _mib(size: int) -> str:
    return f"{size / limits.MIB:g} MiB"
