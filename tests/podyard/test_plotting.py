from xml.etree import ElementTree

import pytest
from matplotlib import rc_context
from matplotlib.figure import Figure

from podyard import plotting


@pytest.mark.parametrize(
    ("text", "shown"),
    [(r"$\nonsense$", r"$\nonsense$"), ("_hidden", "_hidden"), ("<b>\x00\uffff", r"<b>\x00\uffff")],
)
def test_a_label_is_drawn_as_it_is_written(text, shown, tmp_path):
    axes = (figure := Figure()).subplots()
    axes.plot([0, 1], label=plotting.label(text))
    axes.legend()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(tmp_path / "plot.svg")
    assert shown in map(str.strip, ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())
