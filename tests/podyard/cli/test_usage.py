"""The CSV that `podyard usage` writes."""

import pytest

from podyard.cli.commands.usage import cell


@pytest.mark.parametrize("text", ["=1+1", "+1", "-2-A1", "@SUM(A1)", "\t=1", " =1"])
def test_no_csv_cell_is_a_formula(text):
    assert cell(text) == f"'{text}"
    assert cell("ann-1") == "ann-1"
