"""A bundle is a job's folder as a gzipped tar of plain files, named by its SHA-256.

The same files always give the same bytes, whoever packs them and whenever.
"""

import gzip
import hashlib
import io
import os
import stat
import tarfile
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from podyard_proto import limits
from podyard_proto.parsing import InvalidInput

#: In each folder, later files overrule earlier ones.
IGNORE_FILES = (".gitignore", ".podyardignore")
NEVER_SHIPPED = frozenset({".git", "__pycache__", ".ipynb_checkpoints", ".DS_Store"})


class File(NamedTuple):
    """One file to ship. While a folder's files compare equal, its bundle is the same."""

    name: str
    size: int
    executable: bool
    changed_ns: int


class Bundle(NamedTuple):
    """A packed folder, and the SHA-256 that names it."""

    digest: str
    data: bytes


#: Ignore patterns, and the folder that they are relative to.
_Rules = list[tuple[Path, GitIgnoreSpec]]


def scan(folder: Path, leave_out: Collection[Path] = ()) -> tuple[File, ...]:
    """The files to ship. Links are followed; sockets, devices and virtual environments are not."""
    if not folder.is_dir():
        raise InvalidInput(f"workdir: {folder} is not a folder")
    files: list[File] = []
    total = 0
    try:
        for path, info in _walk(folder, _inherited_rules(folder), {folder.resolve(), *leave_out}):
            name = path.relative_to(folder).as_posix()
            files.append(File(name, info.st_size, bool(info.st_mode & 0o100), info.st_ctime_ns))
            total += info.st_size
            if len(files) > limits.BUNDLE_FILES:
                counts = [file._replace(size=1) for file in files]
                raise _too_large(folder, counts, f"{limits.BUNDLE_FILES:,} files")
            if total > limits.BUNDLE_UNPACKED_BYTES:
                raise _too_large(folder, files, _mib(limits.BUNDLE_UNPACKED_BYTES))
    except OSError as error:
        raise InvalidInput(f"cannot read {error.filename}: {error.strerror}") from None
    return tuple(files)


def pack(folder: Path, files: Sequence[File]) -> Bundle:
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
    """Each file that is not ignored. `skip` gains each folder entered, to end cycles of links."""
    rules = rules + _rules_in(folder)
    for path in sorted(folder.iterdir()):
        if path.name in NEVER_SHIPPED:
            continue
        try:
            info = path.stat()
        except OSError:
            if path.is_symlink() or not os.path.lexists(path):
                continue  # A dangling link, or a file that has just gone.
            raise
        if _ignored(path, stat.S_ISDIR(info.st_mode), rules):
            continue
        if stat.S_ISREG(info.st_mode):
            yield path, info
        elif stat.S_ISDIR(info.st_mode) and path.resolve() not in skip and not _is_venv(path):
            yield from _walk(path, rules, skip | {path.resolve()})


def _is_venv(folder: Path) -> bool:
    return (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()


def _rules_in(folder: Path) -> _Rules:
    rules = []
    for path in (folder / name for name in IGNORE_FILES):
        if path.is_file():
            lines = path.read_text("utf-8-sig", errors="replace").splitlines()
            try:
                rules.append((folder, GitIgnoreSpec.from_lines(lines)))
            except ValueError as error:
                raise InvalidInput(f"{path}: {error}") from None
    return rules


def _inherited_rules(folder: Path) -> _Rules:
    """The ignore rules of the repository around the folder, unless they ignore all of it."""
    rules: _Rules = []
    for above in (folder, *folder.parents):
        if above != folder:
            rules = _rules_in(above) + rules
        if (above / ".git").exists():
            return [rule for rule in rules if not _ignored(folder, True, [rule])]
    return []


def _ignored(path: Path, is_folder: bool, rules: _Rules) -> bool:
    for base, spec in reversed(rules):
        name = path.relative_to(base).as_posix() + ("/" if is_folder else "")
        if (verdict := spec.check_file(name).include) is not None:
            return verdict
    return False


def _too_large(folder: Path, files: Sequence[File], limit: str) -> InvalidInput:
    sizes = Counter[str]()
    for file in files:
        sizes[file.name.partition("/")[0]] += file.size
    largest = ", ".join(name for name, _ in sizes.most_common(3))
    return InvalidInput(
        f"workdir {folder} is too large to ship: the limit is {limit}. Most of it is in {largest}. "
        "List what the job does not need in .gitignore or .podyardignore"
    )


def _mib(size: int) -> str:
    return f"{size / limits.MIB:g} MiB"
