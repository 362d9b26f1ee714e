import hashlib
import os
import shutil

from podyard_executor.workspace.outputs import OutputStore
from podyard_proto import limits
from podyard_shared import storage
from support import write_files


def test_storage_follows_the_folder(tmp_path, any_storage):
    work = write_files(tmp_path / "work", {"main.py": "code"})
    store, folder = OutputStore(work, 10**6), storage.locate(*any_storage) / "rank-0"
    assert store.update(folder, 0, 1) is None

    write_files(work, {"a/b/c/d": "1", "log": "one", "__pycache__/main.pyc": ""})
    assert [file.path for file in store.update(folder, 0, 1).files] == ["a/b/c/d", "log"]
    shutil.rmtree(work / "a")
    write_files(work, {"a": "a file now", "log": "two"})
    listed = store.update(folder, 0, 2)
    assert {path: (folder / path).read() for path, _ in folder.files()} == {
        "a": b"a file now",
        "log": b"two",
    }
    assert listed.files[1].sha256 == hashlib.sha256(b"two").hexdigest()


def test_what_is_left_out_is_named_and_deep_files_go_first(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "OUTPUT_FILES", 2)
    (work := tmp_path / "work").mkdir()
    store = OutputStore(work, 10**6)
    write_files(work, {"model": "x" * 99, "env/a": "", "env/b": "", os.fsdecode(b"caf\xe9"): ""})
    (work / "out").symlink_to(tmp_path)
    listed = store.update(storage.locate(tmp_path / "rank-0"), 0, 1)
    assert [file.path for file in listed.files] == ["env/a", "model"]
    assert set(listed.left_out) == {
        "caf\\xe9 (its name is not UTF-8)",
        "out (a link)",
        "env/b (over the limit of 2 files)",
    }
