import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from podyard_layout import ledger
from podyard_layout.core import LayoutCore
from podyard_layout.emulation import emulate
from podyard_proto.inventory import Geometry, HostInfo, Share
from podyard_proto.layout import Placed, PlacementRefused, Released, Withdrawn
from podyard_proto.membership import Freed, HostChanged, HostJoined
from support.layout import Layout, names

A, B, C = (Share(name, (0,)) for name in "abc")


@pytest.fixture
def layout():
    return Layout([HostInfo(name, 2) for name in "abc"])


def test_a_plan_is_refused_only_for_a_taken_or_unhealthy_device(layout):
    layout.place("j", [A])
    layout.turn(HostChanged("b", "draining", "maintenance"))
    assert layout.place("k", [C, A]) == PlacementRefused("k", 1, "chip 0 of a is taken")
    assert layout.place("k", [B]) == PlacementRefused("k", 2, "b is not usable")
    assert layout.place("k", [Share("c", (2,))]) == PlacementRefused("k", 3, "c has no chip 2")
    assert isinstance(layout.place("k", [C, Share("a", (1,))]), Placed)
    layout.restart()


def test_an_exclusive_share_has_its_host_to_itself(layout):
    layout.place("j", [Share("a", (0,), exclusive=True), B])
    assert layout.place("k", [Share("a", (1,))]).reason == "a is taken"
    assert layout.place("k", [Share("b", (1,), exclusive=True)]).reason == "b is taken"


def test_a_lost_share_stays_taken_until_its_host_confirms_it_free(layout):
    layout.place("j", [A, B])
    layout.place("j", [A])
    assert layout.turn(Freed("j", "b", 1), Freed("j", "a", 2), Freed("other", "b", 9)) == []
    assert isinstance(layout.place("k", [B]), PlacementRefused)
    layout.restart()
    assert layout.turn(Freed("j", "b", 2), Freed("j", "b", 2)) == [Released("j", "b", 2)]
    assert isinstance(layout.place("k", [B]), Placed)


def test_a_job_may_take_back_what_it_is_releasing(layout):
    layout.place("j", [A])
    layout.revoke("j")
    assert isinstance(layout.place("j", [A]), Placed)
    assert layout.turn(Freed("j", "a", 2)) == [Released("j", "a", 2)]
    assert isinstance(layout.place("k", [A]), PlacementRefused)


def test_an_old_confirmation_frees_no_newer_loss(layout):
    layout.place("j", [A])
    layout.revoke("j")
    layout.place("j", [A])
    layout.revoke("j")
    layout.turn(Freed("j", "a", 3))
    assert layout.fleet.free() == 5
    layout.turn(Freed("j", "a", 4))
    assert layout.fleet.free() == 6
    assert layout.core.ledger.state.jobs == {}


def test_a_job_that_holds_nothing_is_withdrawn_all_the_same(layout):
    assert layout.revoke("j") == [Withdrawn("j", 1, "ended", "done")]


def test_survivors_keep_their_order(layout):
    layout.place("j", [C])
    assert names(layout.place("j", [A, C]).shares) == ["c", "a"]
    placed = layout.place("j", [A, B, C])
    assert names(placed.shares) == ["c", "a", "b"]
    assert placed.geometry == Geometry("ring", (3,), 1.0)


def test_a_host_that_joins_drained_is_never_shown_as_usable(layout):
    (mapped,) = layout.turn(
        HostJoined(HostInfo("d", 1), "boot", 1), HostChanged("d", "draining", "by ann")
    )
    assert (mapped.usable, mapped.reason) == (False, "by ann")


def test_ended_jobs_are_forgotten(layout, monkeypatch):
    monkeypatch.setattr(ledger, "REMEMBERED_JOBS", 5)
    for number in range(50):
        layout.revoke(f"j{number}")
    assert 5 <= len(layout.core.ledger.state.answered) < 10


def test_the_state_alone_restores_the_core(layout):
    layout.place("j", [A, B])
    layout.place("j", [B, C])
    restored = LayoutCore(layout.core.ledger.state).ledger.fleet
    assert [restored.is_free([share]) for share in (A, B, C)] == [False] * 3
    assert restored.free() == 3


@pytest.mark.parametrize(
    ("pod", "workers", "topology", "expected"),
    [
        ("v5e-16", 2, None, ("mesh", (2, 4), "v5litepod-8", (1, 2, 1), (False,) * 3, 1)),
        (
            "v5e-256",
            32,
            None,
            ("torus", (8, 16), "v5litepod-128", (4, 8, 1), (False, True, False), 1),
        ),
        ("v6e-16", 4, "2x4", ("mesh", (2, 4), "v6e-8", (1, 2, 1), (False,) * 3, 2)),
        ("v4-128", 16, None, ("torus", (4, 4, 4), "v4-128", (2, 2, 4), (True,) * 3, 1)),
        ("v4-128", 8, None, ("mesh", (2, 4, 4), "v4-64", (1, 2, 4), (False,) * 3, 1)),
        ("v5p-256", 16, None, ("torus", (4, 4, 4), "v5p-128", (2, 2, 4), (True, True, False), 1)),
        ("v5e-8", 1, "2x4", ("mesh", (2, 4), "v5litepod-8", (1, 1, 1), (False,) * 3, 1)),
        ("v7x-16", 1, "1x1x1", ("mesh", (1, 1, 1), "tpu7x-2", (1, 1, 1), (False,) * 3, 1)),
    ],
)
def test_a_slice_is_described_as_libtpu_needs_it(pod, workers, topology, expected):
    got = Layout(pod).start("j", workers, topology=topology).geometry
    assert (
        got.mesh,
        got.shape,
        got.accelerator_type,
        got.host_bounds,
        got.wrap,
        got.slices,
    ) == expected


def test_ranks_count_x_fastest_whatever_the_names_and_the_order_of_joining():
    hosts = emulate("v4-128")
    layout = Layout(reversed(hosts))
    placed = layout.place("j", [Share(name, (0, 1, 2, 3)) for name in sorted(layout.hosts)])
    places = [layout.fleet.info(name).coordinates for name in names(placed.shares)]
    assert places[:5] == [(0, 0, 0), (1, 0, 0), (0, 1, 0), (1, 1, 0), (0, 0, 1)]
    # From any chip of a 4x4x4 torus, the other 63 are 192 hops away in all.
    assert placed.geometry.hop_cost == round(192 / 63, 3)


@settings(max_examples=60, deadline=None)
@given(st.randoms(use_true_random=False))
def test_no_device_has_two_owners_under_races_repeats_and_restarts(random):
    layout = Layout([HostInfo(name, 2) for name in "abcd"])
    chips = [Share(name, (chip,)) for name in "abcd" for chip in (0, 1)]
    sent, owners, read = [], {}, 0
    for _ in range(50):
        job = f"j{random.randrange(12)}"
        match random.choice(["plan", "plan", "repeat", "revoke", "free", "restart"]):
            case "plan":
                shares = {share.host: share for share in random.sample(chips, 2)}
                sent.append(layout.allocated(job, shares.values()))
                layout.turn(sent[-1], sent[-1])
            case "repeat" if sent:
                assert layout.turn(random.choice(sent)) == []
            case "revoke":
                layout.revoke(job)
            case "free" if job in layout.core.ledger.state.jobs:
                layout.free(job)
            case "restart":
                layout.restart()
        for event in layout.log[read:]:
            if isinstance(event, Placed | Withdrawn):
                kept = getattr(event, "shares", ())
                assert all(owners.get(share, (event.job_id,))[0] == event.job_id for share in kept)
                owners |= {s: (j, False) for s, (j, _) in owners.items() if j == event.job_id}
                owners |= dict.fromkeys(kept, (event.job_id, True))
            elif isinstance(event, Released):
                lost = (event.job_id, False)
                owners = {s: o for s, o in owners.items() if (s.host, o) != (event.host, lost)}
        read = len(layout.log)
        assert [layout.fleet.is_free([share]) for share in chips] == [
            s not in owners for s in chips
        ]
