import pytest
from msgspec.structs import replace

from podyard_layout.emulation import emulate, round_up
from podyard_proto.inventory import HostInfo, Share
from podyard_proto.layout import HostMapped
from podyard_shared.fleet import Fleet, Need
from support.layout import fleet_of, names

WHOLE = (0, 1, 2, 3)


def cpus(count, chips=1, **info):
    return [HostInfo(f"h{n}", chips, **info) for n in range(count)]


def start(fleet, need, workers=1):
    shares = fleet.find(need, workers)
    fleet.take(shares)
    return shares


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


@pytest.mark.parametrize(
    ("need", "workers", "text"),
    [
        (Need(kind="v5p"), 1, "no host has 'v5p' devices; did you mean 'v5e'?"),
        (Need(kind="v5e"), 3, "it has 3 workers, and the legal sizes on v5e are 1, 2, 4"),
        (Need(kind="v5e", devices=2), 2, "(a slice of several hosts takes all their chips)"),
        (Need(kind="v5e", devices=3), 1, "no host can make a legal part of a host with 3 devices"),
        (Need(topology="8x8"), 16, "no v5e pod offers a slice of 8x8"),
        (Need(topology="2x2x2"), 2, "no pod has a grid with 2x2x2 slices"),
        (Need(kind="v5e", topology="3x3"), 1, "v5e has no topology 3x3; it has 1x1, 2x2, 2x4"),
        (Need(kind="v5e", percent=50), 1, "a TPU chip has one owner"),
        (Need(kind="cpu"), 3, "it needs 3 hosts, and the largest pod that suits has 2"),
        (Need(devices=16), 1, "it needs 16 devices a worker, and the largest host has 4"),
        (Need(cpu_cores=9), 1, "it needs 9 CPU cores, and the most on offer is 8"),
        (Need(group="lab"), 1, "no host is in the group 'lab'"),
    ],
)
def test_a_job_that_can_never_fit_is_told_why(need, workers, text):
    shortfall = fleet_of([*cpus(2, cpu_cores=8), *emulate("v5e-16")]).shortfall(need, workers)
    assert shortfall.resource == "never"
    assert text in shortfall.text


def test_a_job_that_must_wait_is_told_what_is_short():
    hosts = cpus(2, chips=4, cpu_cores=8)
    fleet = fleet_of(hosts)
    start(fleet, Need(devices=1, cpu_cores=6), 2)
    assert fleet.shortfall(Need(), 2).text == "needs 8 cpu devices; 6 free, 2 short"
    assert (
        fleet.shortfall(Need(devices=1, cpu_cores=3), 1).text
        == "needs 3 CPU cores a worker; 2 free, 1 short"
    )
    fleet.update(HostMapped(hosts[1], False, "lost"))
    assert fleet.shortfall(Need(), 2).text == "needs 2 cpu hosts; 1 usable, without h1"


def test_enough_chips_that_form_no_box_evict_nothing():
    fleet = fleet_of("v5e-16")
    shares = {n: [Share(f"host-{n}", WHOLE)] for n in range(4)}
    fleet.take(share for (share,) in shares.values())
    cost = dict.fromkeys(shares, 1)
    assert fleet.cheapest_victims(Need(), 2, {0: shares[0], 3: shares[3]}, cost) is None
    assert fleet.cheapest_victims(Need(), 2, {n: shares[n] for n in (0, 1, 3)}, cost) == [1, 3]


def test_one_job_that_opens_several_hosts_beats_several_cheaper_ones():
    fleet = fleet_of(cpus(6))
    holdings = {"wide": start(fleet, Need(), 3)} | {n: start(fleet, Need()) for n in "abc"}
    cost = {"wide": 5, "a": 2, "b": 2, "c": 2}
    assert fleet.cheapest_victims(Need(), 3, holdings, cost) == ["wide"]
    assert fleet.cheapest_victims(Need(), 1, holdings, cost) == ["a"]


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


@pytest.mark.parametrize(
    ("pod", "asked", "granted"),
    [("v5e-256", 3, 4), ("v5e-256", 33, 64), ("v5e-256", 257, 512), ("v4-8192", 129, 192)],
)
def test_a_size_is_rounded_up_to_a_legal_shape(pod, asked, granted):
    resources, devices = round_up(pod, asked)
    fleet = fleet_of(emulate(pod, pods=2 if granted == 512 else 1))
    need = Need(devices=resources.devices_per_worker, topology=resources.topology)
    assert devices == granted == fleet.devices(fleet.find(need, resources.workers))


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
