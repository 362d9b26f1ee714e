import io
import os
import subprocess

import pytest

from podyard import bundles
from podyard_executor.workspace.unpacking import unpack
from podyard_proto import limits
from podyard_proto.parsing import InvalidInput
from support import write_files


def names(folder):
    return [file.name for file in bundles.scan(folder)]


def pack(folder):
    return bundles.pack(folder, bundles.scan(folder))


def test_ignore_files_are_honoured_at_every_level(tmp_path):
    write_files(tmp_path, {".git/HEAD": "", ".gitignore": "*.log\n/job/cache/\n"})
    job = write_files(
        tmp_path / "job",
        {
            ".gitignore": "data/\nsecret.txt\nvocabulary.txt\n",
            ".podyardignore": "!vocabulary.txt\nnotes.md\n",
            "sub/.gitignore": "!kept.log\n/local.py\n",
        }
        | dict.fromkeys(["a.py", "a.log", "cache/x", "data/x", "notes.md", "vocabulary.txt"], "")
        | dict.fromkeys(["sub/kept.log", "sub/local.py", "sub/secret.txt", "sub/in/local.py"], "")
        | dict.fromkeys(["env/pyvenv.cfg", "__pycache__/a.pyc"], ""),
    )
    shipped = [name for name in names(job) if not name.endswith("ignore")]
    assert shipped == ["a.py", "sub/in/local.py", "sub/kept.log", "vocabulary.txt"]


def test_a_folder_that_its_repository_ignores_is_still_shipped(tmp_path):
    write_files(tmp_path, {".git/HEAD": "", ".gitignore": "scratch/\n", "scratch/a/train.py": ""})
    assert names(tmp_path / "scratch/a") == ["train.py"]


def test_links_are_followed_but_not_in_circles(tmp_path):
    write_files(tmp_path, {"library/tools.py": "x = 1", "job/run.sh": "true"})
    job = tmp_path / "job"
    (job / "run.sh").chmod(0o700)
    (job / "library").symlink_to("../library")
    (job / "again").symlink_to(".")
    (job / "dangling").symlink_to("nowhere")
    os.mkfifo(job / "pipe")
    unpack(io.BytesIO(pack(job).data), tmp_path / "out")
    assert names(tmp_path / "out") == ["library/tools.py", "run.sh"]
    assert (tmp_path / "out/library/tools.py").read_text() == "x = 1"
    assert os.access(tmp_path / "out/run.sh", os.X_OK)


def test_the_digest_follows_the_content_alone(tmp_path):
    one = write_files(tmp_path / "one", {"a": "1", "b/c": "2"})
    two = write_files(tmp_path / "two", {"b/c": "2", "a": "1"})
    os.utime(two / "a", (0, 0))
    assert pack(one) == pack(two)
    assert pack(write_files(two, {"a": "3"})).digest != pack(one).digest


@pytest.mark.parametrize("limit", ["BUNDLE_BYTES", "BUNDLE_UNPACKED_BYTES"])
def test_a_folder_over_the_limit_names_its_largest_part(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, limits.MIB)
    write_files(tmp_path, {"a.py": "", "weights/small": ""})
    (tmp_path / "weights/large").write_bytes(os.urandom(2 * limits.MIB))
    with pytest.raises(InvalidInput, match=r"the limit is 1 MiB.*Most of it is in weights"):
        pack(tmp_path)


def test_what_git_tracks_is_shipped_unless_podyardignore_matches_it(tmp_path):
    tracked = ["logs.py", "data/loader.py", "data/deep/é.py", "weights.bin", "inner/logic.py"]
    others = ["log.txt", "data/large.npy", "data/deep/large.npy", "data/other/x"]
    job = write_files(tmp_path / "job", dict.fromkeys(tracked + others, ""))
    for repository, added in {job / "inner": tracked[4:], tmp_path: tracked[:4]}.items():
        subprocess.run(["git", "init", "--quiet"], cwd=repository, check=True)
        subprocess.run(["git", "add", "-f", *(job / n for n in added)], cwd=repository, check=True)
    write_files(tmp_path, {".gitignore": "log*\ndata/\n", "job/.podyardignore": "*.bin\n"})
    assert set(names(job)) == {".podyardignore", *tracked} - {"weights.bin"}
    assert bundles.ignored_among(job, [*tracked, *others, "absent"]) == ["weights.bin", *others]


def test_links_and_patterns_that_would_take_for_ever_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "BUNDLE_FILES", 100)
    for level in range(30):
        (tmp_path / str(level)).mkdir()
        for name in "ab":
            (tmp_path / str(level) / name).symlink_to(f"../{level + 1}")
    with pytest.raises(InvalidInput, match="100 folders"):
        names(tmp_path)
    (tmp_path / ".gitignore").write_text("*a" * 20)
    with pytest.raises(InvalidInput, match="more than 6 wildcards"):
        names(tmp_path)
