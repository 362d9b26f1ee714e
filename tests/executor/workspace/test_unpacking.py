import io
import os
import tarfile
import time

import pytest

from podyard_executor.workspace.unpacking import unpack
from podyard_proto import limits
from podyard_proto.parsing import InvalidInput


def archive_of(*files):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz") as archive:
        for name, content, mode in files:
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), mode
            archive.addfile(member, io.BytesIO(content))
    return io.BytesIO(data.getvalue())


def test_a_file_keeps_its_content_and_whether_it_is_executable_and_nothing_else(tmp_path):
    unpack(archive_of(("bin/run", b"true", 0o4777), ("notes", b"text", 0o000)), tmp_path)
    run, notes = tmp_path / "bin/run", tmp_path / "notes"
    assert (run.read_bytes(), run.stat().st_mode & 0o7777) == (b"true", 0o755)
    assert (notes.read_bytes(), notes.stat().st_mode & 0o7777) == (b"text", 0o644)
    assert notes.stat().st_mtime == pytest.approx(time.time(), abs=600)


@pytest.mark.parametrize(("limit", "most"), [("BUNDLE_FILES", 1), ("BUNDLE_UNPACKED_BYTES", 7)])
def test_unpacking_stops_before_the_file_that_passes_a_limit(tmp_path, monkeypatch, limit, most):
    monkeypatch.setattr(limits, limit, most)
    with pytest.raises(InvalidInput, match="unpacks to more than"):
        unpack(archive_of(("a", b"1234", 0o644), ("b", b"5678", 0o644)), tmp_path)
    assert os.listdir(tmp_path) == ["a"]


@pytest.mark.parametrize("names", [("a", "a"), ("a", "a/b"), ("a", "a/b/c"), ("a/b", "a")])
def test_an_archive_whose_names_collide_is_damaged(tmp_path, names):
    with pytest.raises(InvalidInput, match="damaged"):
        unpack(archive_of(*((name, b"", 0o644) for name in names)), tmp_path)


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("../escaped", tarfile.REGTYPE, "points outside"),
        ("{}/escaped", tarfile.REGTYPE, "points outside"),
        ("link", tarfile.SYMTYPE, "not a plain file"),
        ("link", tarfile.LNKTYPE, "not a plain file"),
        ("pipe", tarfile.FIFOTYPE, "not a plain file"),
    ],
)
def test_only_plain_files_inside_the_folder_are_unpacked(tmp_path, name, kind, message):
    member = tarfile.TarInfo(name.format(tmp_path))
    member.type, member.linkname = kind, str(tmp_path)
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz") as archive:
        archive.addfile(member)
    with pytest.raises(InvalidInput, match=message):
        unpack(io.BytesIO(data.getvalue()), tmp_path / "out")
    assert list(tmp_path.rglob("*")) == [tmp_path / "out"]


def test_a_cut_archive_is_damaged(tmp_path):
    data = archive_of(("a", os.urandom(9000), 0o644)).getvalue()
    with pytest.raises(InvalidInput, match="damaged"):
        unpack(io.BytesIO(data[:5000]), tmp_path / "out")
