"""Which jobs would have to go."""

from podyard_proto.inventory import Share
from podyard_shared.fleet import Need
from support.fleets import WHOLE, cpus, start
from support.layout import fleet_of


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
