import io
import os
import subprocess
import sys

import pytest

from podyard_proto.parsing import InvalidInput
from podyard_shared import storage
from podyard_shared.storage import File


@pytest.fixture
def folder(any_storage):
    return storage.locate(*any_storage)


def test_a_file_is_read_whole_in_ranges_and_in_pieces(folder):
    content, file = os.urandom(9 * 2**20), folder / "deep/file"
    file.upload(io.BytesIO(content))
    assert file.size() == len(content) and file.read() == content
    for start, stop in (0, 1), (5, 9), (7, 7), (len(content) - 2, 2**30), (len(content), None):
        assert file.read(start, stop) == content[start:stop]
    assert b"".join(file.stream(3)) == content[3:]


def test_names_are_literal_and_removal_spares_neighbours(folder):
    names = ["a[0]*/é %41+#?.txt", "a[0]*/sub/empty", "a[0]*-2/x", "a0/x"]
    for name in names:
        (folder / name).write(b"" if "empty" in name else b"abc")
    assert folder.children() == ["a0", "a[0]*", "a[0]*-2"]
    assert sorted((folder / "a[0]*").files()) == [File("sub/empty", 0), File("é %41+#?.txt", 3)]
    assert (folder / names[0]).read() == b"abc" and (folder / names[1]).read(0, 9) == b""
    for name in ("a[0]*", "a0/x", "never-written"):
        (folder / name).remove()
    assert [file.path for file in folder.files()] == ["a[0]*-2/x"]


def test_what_is_missing_is_not_found(folder):
    assert folder.children() == [] == list(folder.files()) and not folder.is_file()
    with pytest.raises(FileNotFoundError):
        (folder / "nothing").read()


def test_an_upload_that_fails_leaves_no_file(folder):
    class Breaking(io.RawIOBase):
        def readable(self):
            return True

        def readinto(self, buffer):
            raise OSError("the source broke")

    with pytest.raises(OSError, match="the source broke"):
        (folder / "file").upload(Breaking())
    assert list(folder.files()) == []


@pytest.mark.slow
def test_each_location_has_its_own_credentials(s3):
    storage.locate("s3://runs/mine", s3).write(b"x")
    with pytest.raises(PermissionError, match="s3://runs/mine"):
        storage.locate("s3://runs/mine", s3 | {"AWS_SECRET_ACCESS_KEY": "wrong"}).read()


@pytest.mark.parametrize("url", ["az://a/b", "s3:///b", "gcs://a"])
def test_other_urls_are_refused(url):
    with pytest.raises(InvalidInput, match="gs://BUCKET"):
        storage.locate(url)


def test_importing_it_loads_no_client_and_no_jax():
    code = "import sys, podyard_shared.storage; print({*sys.argv} & {*sys.modules})"
    command = [sys.executable, "-c", code, "jax", "boto3", "google.auth"]
    assert subprocess.check_output(command, text=True) == "set()\n"
