import hashlib

import pytest

from podyard_proto.files import OutputFile, OutputList
from podyard_shared.outputs import is_plain_path, merge


def kept(rank, generation, files):
    listed = (
        OutputFile(path, len(text), hashlib.sha256(text.encode()).hexdigest())
        for path, text in files.items()
    )
    return OutputList(1, rank, generation, tuple(listed))


def sources(**lists):
    return {path: (name, file.path) for path, (name, file) in merge(lists).items()}


def test_no_version_from_a_host_that_left_is_lost():
    assert sources(
        gone=kept(0, 1, {"log": "early", "same": "s", "once": "o"}),
        a=kept(0, 2, {"log": "late", "same": "s", "own": "0"}),
        b=kept(1, 2, {"own": "1"}),
    ) == {
        "generation-1/rank-0/log": ("gone", "log"),
        "log": ("a", "log"),
        "once": ("gone", "once"),
        "rank-0/own": ("a", "own"),
        "rank-1/own": ("b", "own"),
        "same": ("a", "same"),
    }


@pytest.mark.parametrize(
    ("first", "second"),
    [({"x": "a"}, {"x/y": "b"}), ({"x": "a", "rank-1/x": "c"}, {"x": "b"})],
)
def test_names_that_would_clash_all_go_by_rank(first, second):
    found = sources(a=kept(0, 1, first), b=kept(1, 1, second))
    assert set(found) == {f"rank-0/{p}" for p in first} | {f"rank-1/{p}" for p in second}


def test_only_a_path_that_stays_inside_is_plain():
    assert all(map(is_plain_path, ["a", "..a/b..", "a\nb", "a\\..\\b"]))
    assert not any(map(is_plain_path, ["", "/a", "a/", "..", "a/../b", "./a", "a\0"]))
