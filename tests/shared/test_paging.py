"""Serving a long list one page at a time."""

import pytest

from podyard_shared.paging import by_position, fill_page


@pytest.mark.parametrize(
    ("words", "limits", "expected"),
    [
        ("", {"max_items": 2}, [""]),
        ("a b c d", {"max_items": 2}, ["a b", "c d"]),
        ("a b c", {"max_items": 2}, ["a b", "c"]),
        ("a bb enormous c", {"max_size": 3, "size_of": len}, ["a bb", "enormous", "c"]),
    ],
)
def test_pages_keep_to_their_limits_and_miss_nothing(words, limits, expected):
    pages, cursor = [], 0
    while cursor is not None:
        page = fill_page(by_position(words.split(), cursor), **limits)
        pages.append(" ".join(page.items))
        cursor = page.cursor
    assert pages == expected
