"""Which of the free places a job gets."""

import pytest

from podyard_proto.inventory import HostInfo, Share
from podyard_proto.layout import HostMapped
from podyard_shared.fleet import Fleet, Need
from support.fleets import WHOLE, cpus, start
from support.layout import fleet_of, names


def test_pack_leaves_the_largest_box_free_and_first_fit_does_not():
    largest = {}
    for policy in ("pack", "first_fit"):
        fleet = fleet_of("v5e-64")
        fleet.take([Share("host-15", WHOLE)])
        start(fleet, Need(policy=policy))
        start(fleet, Need(policy=policy), 2)
        largest[policy] = fleet.largest(Need(), 1, 16)
    assert largest == {"pack": 8, "first_fit": 4}


def test_pack_fills_a_used_host_before_it_opens_another():
    for fleet in (fleet_of("v5e-16"), fleet_of(cpus(3, chips=4))):
        first = start(fleet, Need(devices=1))
        assert names(start(fleet, Need(devices=2))) == names(first)


@pytest.mark.parametrize(
    "hosts", ["v5e-256", [HostInfo(f"h{n}", 1, rack=f"r{n // 4}") for n in range(16)]]
)
def test_spread_uses_every_rack(hosts):
    fleet = fleet_of(hosts)
    topology = "2x2" if hosts == "v5e-256" else None

    def racks(policy):
        shares = fleet.find(Need(topology=topology, policy=policy), 4)
        return len({fleet.info(share.host).rack for share in shares})

    assert (racks("pack"), racks("spread")) == (1, 4)


def test_coolest_goes_by_temperature_and_takes_no_unknown_for_cool():
    fleet = Fleet()
    heats = [("warm", 82), ("unknown", None), ("cool", 60), ("cool", 40)]
    for info, (heat, celsius) in zip(cpus(4), heats, strict=True):
        fleet.update(HostMapped(info, True, "", heat=heat, celsius=celsius))
    assert names(fleet.find(Need(policy="coolest"), 4)) == ["h3", "h2", "h1", "h0"]
    assert names(fleet.find(Need(), 3)) == ["h2", "h3", "h1"]


def test_a_job_keeps_its_hosts_when_it_grows_shrinks_or_loses_one():
    hosts = cpus(6, chips=2)
    fleet, need = fleet_of(hosts), Need(devices=1)
    held = [Share(f"h{n}", (1,)) for n in (2, 3, 4)]
    fleet.take(held)
    assert set(held) < set(fleet.find(need, 4, keep=held))
    assert set(fleet.find(need, 2, keep=held)) < set(held)
    fleet.update(HostMapped(hosts[3], False, "lost"))
    assert names(fleet.find(need, 3, keep=held, avoid={"h0"})) == ["h2", "h4", "h1"]
    assert fleet.survivors(held) == (held[0], held[2])
    assert fleet.largest(need, 1, 64, keep=held) == 5
