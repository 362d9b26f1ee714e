from podyard_proto.inventory import HostInfo, Share
from podyard_proto.layout import Placed, PlacementRefused
from podyard_proto.membership import HostChanged, HostCordoned
from podyard_shared.fleet import Need
from support.layout import Layout, names


def test_a_cordoned_host_is_open_only_to_the_job_that_is_on_it():
    layout, need = Layout([HostInfo(name, 2) for name in "ab"]), Need(devices=1)
    held = layout.place("old", [Share("a", (0,))]).shares
    layout.turn(HostCordoned("a", "cordoned by ann"))
    layout.join(HostInfo("a", 2))
    layout.restart()

    assert layout.fleet.find(need, 2) is None
    assert isinstance(layout.place("new", [Share("a", (1,))]), PlacementRefused)
    grown = layout.fleet.find(need, 2, keep=held)
    assert names(grown) == ["a", "b"]
    assert isinstance(layout.place("old", grown), Placed)
    assert layout.fleet.survivors(grown) == grown
    assert not layout.fleet.fits(need, 2)

    layout.turn(HostChanged("a", "lost", "it was silent"))
    assert names(layout.fleet.survivors(grown)) == ["b"]
