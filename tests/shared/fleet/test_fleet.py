import pytest
from msgspec.structs import replace

from podyard_layout.emulation import emulate
from podyard_proto.inventory import HostInfo, Share
from podyard_proto.layout import HostMapped
from podyard_shared.fleet import Need
from support.fleets import cpus, start
from support.layout import fleet_of, names


def test_an_elastic_job_moves_between_legal_boxes():
    hosts = emulate("v5e-64")
    fleet = fleet_of(hosts)
    held = fleet.find(Need(), 4, avoid={f"host-{n}" for n in range(10)})
    fleet.take(held)
    assert fleet.sizes(Need()) == (1, 2, 4, 8, 16)
    assert set(held) < set(fleet.find(Need(), 8, keep=held))
    assert fleet.largest(Need(), 1, 15, keep=held) == 8
    assert fleet.survivors(held) == ()


def test_a_job_of_several_slices_resizes_by_whole_slices_and_keeps_those_that_are_whole():
    hosts = emulate("v5e-16", pods=3)
    fleet, need = fleet_of(hosts), Need(topology="4x4")
    assert (fleet.sizes(need), fleet.default_size(need)) == ((4, 8, 12), 4)
    held = start(fleet, need, 12)
    fleet.update(HostMapped(hosts[5], False, "lost"))
    assert fleet.largest(need, 1, 12, keep=held) == 8
    assert {fleet.info(s.host).pod for s in fleet.find(need, 8, keep=held)} == {"pod-0", "pod-2"}


def test_v3_has_no_multi_slice():
    assert fleet_of(emulate("v3-32", pods=2)).sizes(Need(topology="4x4")) == (4,)


@pytest.mark.parametrize(
    ("pod", "legal"),
    [("v5e-4", [1, 2, 4]), ("v5e-8", [1, 2, 8]), ("v6e-8", [1, 2, 4, 8]), ("v7x-8", [2, 4, 8])],
)
def test_the_legal_parts_of_one_host(pod, legal):
    fleet = fleet_of(pod)
    assert [n for n in range(1, 9) if fleet.fits(Need(devices=n), 1)] == legal


def test_two_chips_are_linked_neighbours():
    fleet = fleet_of("v5e-4")
    fleet.take([Share("host-0", (1,)), Share("host-0", (2,))])
    assert fleet.shortfall(Need(devices=2), 1).resource == "fragmentation"
    fleet.give([Share("host-0", (2,))])
    assert fleet.find(Need(devices=2), 1)[0].chips == (2, 3)
    assert fleet.find(Need(devices=1), 1)[0].chips == (0,)


def test_a_pod_can_allow_only_itself():
    fleet = fleet_of("v5e-16", whole_pod_only=True)
    assert fleet.sizes(Need()) == (4,)
    assert "whole_pod_only" in fleet.shortfall(Need(devices=1), 1).text


def test_hosts_with_no_coordinates_are_never_guessed_into_a_box():
    fleet = fleet_of([replace(host, coordinates=None) for host in emulate("v5e-16")])
    assert fleet.sizes(Need()) == (1,)
    assert "the coordinates of 4 hosts are not known" in fleet.shortfall(Need(), 4).text


def test_a_mixed_fleet_gives_one_kind_by_group_and_capability():
    gpus = [
        HostInfo(f"g{n}", 8, platform="gpu", kind="h100", tflops=989, groups=("fast",) * (n > 0))
        for n in range(3)
    ]
    fleet = fleet_of([*cpus(4), *gpus, *emulate("v5e-16")])
    assert fleet.kind(fleet.find(Need(), 1)) == "h100"
    assert not fleet.could_fit(Need(), 5)
    assert names(fleet.find(Need(group="fast"), 2)) == ["g1", "g2"]
    assert fleet.kinds(Need(tflops=500)) == {"h100"}
    assert (fleet.total(), fleet.total("v5e")) == (44, 16)
