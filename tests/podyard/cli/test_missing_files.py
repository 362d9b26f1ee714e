import pytest

from podyard.cli.missing_files import left_out
from support import write_files

NO_FILE = "FileNotFoundError: [Errno 2] No such file or directory: "


@pytest.mark.parametrize(
    ("error", "found"),
    [
        (NO_FILE + "'data/my words.txt'", ["data/my words.txt"]),
        (NO_FILE + "'/var/lib/h/jobs/j-1/work/vocab.bin'", ["vocab.bin"]),
        ("cat: ./vocab.bin: No such file or directory", ["vocab.bin"]),
        ("ModuleNotFoundError: No module named 'pkg.local'", ["pkg/local.py"]),
        ("ImportError: cannot import name 'local' from 'pkg' (unknown)", ["pkg/local.py"]),
        (NO_FILE + "'train.py'", []),
        (NO_FILE + "'absent.bin'", []),
        ("ValueError: vocab.bin is too short", []),
    ],
)
def test_only_an_ignored_file_that_the_job_missed_is_named(tmp_path, error, found):
    files = dict.fromkeys(["data/my words.txt", "vocab.bin", "pkg/local.py", "train.py"], "")
    write_files(tmp_path, files | {".gitignore": "data/\n*.bin\nlocal.py\n"})
    assert left_out(error, tmp_path) == [tmp_path / name for name in found]
