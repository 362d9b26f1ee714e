"""What is taken of each host, as jobs and hosts come and go."""

import pytest

from podyard_proto.inventory import HostInfo, Share
from podyard_proto.layout import HostMapped
from podyard_shared.fleet import Need
from support.fleets import cpus, start
from support.layout import fleet_of, names


def test_a_copy_is_independent_and_takes_are_counted():
    hosts = cpus(2)
    fleet = fleet_of(hosts)
    shares = start(fleet, Need())
    other = fleet.copy()
    other.take(shares)
    other.give(shares)
    other.update(HostMapped(hosts[1], False, "lost"))
    assert (fleet.free(), other.free()) == (1, 0)
    other.give(shares)
    assert (fleet.free(), other.free()) == (1, 1)
    with pytest.raises(ValueError, match="were not taken"):
        other.give(shares)


def test_shares_outlive_a_host_that_comes_back_smaller():
    fleet = fleet_of(cpus(1, chips=4))
    shares = [Share("h0", (3,))]
    fleet.take(shares)
    fleet.update(HostMapped(HostInfo("h0", 2), True, ""))
    assert fleet.find(Need(devices=1), 1)[0].chips == (0,)
    assert not fleet.fits(Need(exclusive=True), 1)
    fleet.give(shares)
    assert fleet.free() == fleet.total() == 2


def test_hosts_that_come_and_go_leave_nothing_behind():
    fleet = fleet_of("v5e-16")
    box = start(fleet, Need(), 2)
    for info in cpus(100):
        fleet.update(HostMapped(info, True, ""))
        assert names(fleet.find(Need(kind="cpu"), 1)) == [info.name]
        fleet.remove(info.name)
    assert fleet.host_index.usable.bit_length() == 4 and len(fleet.host_index.by_name) == 4
    assert set(names(box)).isdisjoint(names(fleet.find(Need(), 2)))
    assert (fleet.total(), fleet.free(), fleet.kinds()) == (16, 8, {"v5e"})
