import pytest

from podyard_shared.wording import counted


@pytest.mark.parametrize(
    ("number", "text"),
    [(0, "0 chips"), (1, "1 chip"), (1.0, "1 chip"), (2.5, "2.5 chips"), (10**6, "1000000 chips")],
)
def test_only_one_is_singular(number, text):
    assert counted(number, "chip") == text
