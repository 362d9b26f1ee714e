"""The bit arithmetic, against a search of every box by its coordinates."""

from itertools import combinations, product
from math import prod

from hypothesis import given, settings
from hypothesis import strategies as st

from podyard_layout.emulation import emulate
from podyard_proto.inventory import HostInfo, Share
from podyard_proto.layout import HostMapped
from podyard_shared.fleet import Need
from support.layout import fleet_of

#: In hosts. Written out here, so that a mistake in the table cannot hide.
FLAT = [(1, 1, 1), (1, 2, 1), (2, 2, 1), (2, 4, 1), (4, 4, 1), (4, 8, 1), (8, 8, 1)]
SOLID = [(1, 1, 1), (1, 1, 2), (1, 1, 4), (1, 2, 4)] + [
    (2 * x, 2 * y, 4 * z) for x, y, z in product(range(1, 4), repeat=3)
]
PODS = {"v5e-16": FLAT, "v5e-64": FLAT, "v6e-128": FLAT, "v4-128": SOLID, "v5p-4x8x12": SOLID}
POLICIES = st.sampled_from(["pack", "spread", "coolest", "first_fit"])
WHOLE = (0, 1, 2, 3)


def every_box(hosts, sides, aligned):
    at = {(host.pod, host.coordinates): host.name for host in hosts}
    for pod, origin in at:
        if aligned and any(start % side for start, side in zip(origin, sides, strict=True)):
            continue
        cells = product(*(range(a, a + side) for a, side in zip(origin, sides, strict=True)))
        box = frozenset(at.get((pod, cell)) for cell in cells)
        if None not in box:
            yield box


def can_pack(boxes, count):
    if count == 0 or len(frozenset().union(*boxes)) < count * len(next(iter(boxes), "-")):
        return count == 0
    first, *rest = boxes
    return can_pack([b for b in rest if not b & first], count - 1) or can_pack(rest, count)


@st.composite
def pods(draw):
    name = draw(st.sampled_from(list(PODS)))
    hosts, aligned = emulate(name, draw(st.integers(1, 2))), draw(st.booleans())
    fleet = fleet_of(draw(st.permutations(hosts)), aligned=aligned)
    some = st.lists(st.sampled_from(hosts), max_size=len(hosts) // 4, unique=True)
    for host in draw(some):
        fleet.update(HostMapped(host, True, "", heat="warm", celsius=85, aligned=aligned))
    down = draw(some)
    for host in down:
        fleet.update(HostMapped(host, False, "lost", aligned=aligned))
    return fleet, hosts, PODS[name], aligned, {host.name for host in down}


@settings(max_examples=120, deadline=None)
@given(pods(), st.data())
def test_a_slice_is_a_free_legal_box_and_is_found_whenever_there_is_one(pod, data):
    fleet, hosts, shapes, aligned, closed = pod
    held = []
    for _ in range(8):
        if held and data.draw(st.integers(0, 3)) == 0:
            shares = held.pop(data.draw(st.integers(0, len(held) - 1)))
            fleet.give(shares)
            closed -= {share.host for share in shares}
        workers = data.draw(st.sampled_from([1, 1, 2, 2, 3, 4, 8, 16, 32, 48]))
        need = Need(policy=data.draw(POLICIES))
        sized = [sides for sides in shapes if prod(sides) == workers]
        free = [b for sides in sized for b in every_box(hosts, sides, aligned) if not b & closed]
        shares = fleet.find(need, workers)
        assert bool(shares) == bool(free) == fleet.fits(need, workers)
        assert (fleet.shortfall(need, workers) is None) == bool(free)
        if shares:
            assert {share.host for share in shares} in free
            assert [share.chips for share in shares] == [WHOLE] * workers
            fleet.take(shares)
            held.append(shares)
            closed |= {share.host for share in shares}
        assert fleet.free() == 4 * (len(hosts) - len(closed))


@settings(max_examples=80, deadline=None)
@given(pods(), st.integers(0, 2), st.integers(2, 4), POLICIES)
def test_several_slices_are_equal_and_apart_and_found_whenever_they_exist(pod, n, count, policy):
    fleet, hosts, shapes, aligned, closed = pod
    x, y, z = sides = shapes[n + 1]
    topology = f"{2 * x}x{2 * y}" + (f"x{z}" if shapes is SOLID else "")
    free = [box for box in every_box(hosts, sides, aligned) if not box & closed]
    shares = fleet.find(Need(topology=topology, policy=policy), count * prod(sides))
    assert bool(shares) == can_pack(free, count)
    if shares:
        assert len({share.host for share in shares}) == count * prod(sides)
        for number in range(count):
            assert {share.host for share in shares if share.slice == number} in free


@settings(max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.sampled_from([1, 2, 4]), st.integers(1, 9)), max_size=7), st.data())
def test_the_victims_are_the_cheapest_that_open_a_box(jobs, data):
    fleet, holdings, cost = fleet_of("v5e-32"), {}, {}
    for number, (workers, price) in enumerate(jobs):
        avoid = data.draw(st.sets(st.sampled_from([f"host-{n}" for n in range(8)]), max_size=3))
        if shares := fleet.find(Need(policy="first_fit"), workers, avoid=avoid):
            fleet.take(shares)
            if price < 9:
                holdings[number], cost[number] = shares, price
    workers = data.draw(st.sampled_from([1, 2, 4, 8]))

    def opens(going):
        with fleet.without([share for job in going for share in holdings[job]]):
            return fleet.fits(Need(), workers)

    subsets = (s for size in range(len(holdings) + 1) for s in combinations(holdings, size))
    prices = [sum(cost[job] for job in going) for going in subsets if opens(going)]
    victims = fleet.cheapest_victims(Need(), workers, holdings, cost)
    if prices:
        assert opens(victims) and sum(cost[job] for job in victims) == min(prices)
    else:
        assert victims is None


NEEDS = st.builds(
    Need,
    devices=st.sampled_from([None, 1, 2, 3]),
    percent=st.sampled_from([100, 100, 60, 25]),
    cpu_cores=st.sampled_from([0, 0.1, 3]),
    policy=POLICIES,
) | st.builds(Need, devices=st.sampled_from([None, 1]), exclusive=st.just(True))


@settings(max_examples=100, deadline=None)
@given(st.lists(st.tuples(NEEDS, st.integers(1, 3)), max_size=12))
def test_hosts_with_no_grid_are_never_overfilled_and_never_wasted(requests):
    hosts = [
        HostInfo(f"h{n}", chips, kind=kind, cpu_cores=4, rack=f"r{n % 2}")
        for n, (chips, kind) in enumerate(
            [(2, "cpu"), (4, "cpu"), (4, "cpu"), (4, "t4"), (4, "t4")]
        )
    ]
    fleet, taken = fleet_of(hosts), []

    def is_sound(host, shares):
        return (
            all(sum(s.percent for s in shares if c in s.chips) <= 100 for c in range(host.chips))
            and sum(share.cpu_cores for share in shares) <= host.cpu_cores + 1e-9
            and (len(shares) <= 1 or not any(share.exclusive for share in shares))
        )

    def could_take(host, need):
        present = [share for share in taken if share.host == host.name]
        return any(
            is_sound(
                host, [*present, Share("", c, need.percent, need.cpu_cores, 0, need.exclusive)]
            )
            for c in combinations(range(host.chips), need.devices or host.chips)
        )

    for need, workers in requests:
        able = [(h.kind, need.devices or h.chips) for h in hosts if could_take(h, need)]
        shares = fleet.find(need, workers)
        assert bool(shares) == any(able.count(sort) >= workers for sort in able)
        if shares:
            assert len({(fleet.info(s.host).kind, len(s.chips)) for s in shares}) == 1
            assert len({share.host for share in shares}) == workers
            fleet.take(shares)
            taken += shares
        assert all(is_sound(h, [s for s in taken if s.host == h.name]) for h in hosts)
    fleet.give(taken)
    assert fleet.free() == fleet.total() == 18
