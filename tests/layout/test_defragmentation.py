import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from podyard_proto.inventory import HostInfo
from podyard_proto.layout import MovesProposed
from podyard_proto.scheduler import Blocked
from podyard_proto.telemetry import ZoneReading
from podyard_shared.fleet import Need
from podyard_shared.shell.core import Report
from support.layout import Layout, names, spec


def checkerboard(pod="v5e-16", job=None, **config):
    layout = Layout(pod, **config)
    for name, host in list(layout.hosts.items()):
        if sum(host.info.coordinates) % 2 == 0:
            layout.start(f"on-{name}", on=[name], **job or {})
    return layout


def ask(layout, workers, wait_s=None, **resources):
    (answer,) = layout.turn(Blocked("big", spec(**resources), workers, wait_s))
    return answer


@pytest.mark.parametrize(("pod", "half", "moves"), [("v5e-16", 2, 1), ("v5e-256", 32, 16)])
def test_a_checkerboard_is_opened_by_the_fewest_moves(pod, half, moves):
    layout = checkerboard(pod)
    assert layout.fleet.shortfall(Need(), half).text.startswith("fragmentation: ")
    proposal = ask(layout, half)
    assert len(proposal.moves) == moves
    layout.make(proposal)
    assert layout.fleet.find(Need(), half) == proposal.room
    layout.restart()


@pytest.mark.parametrize("job", [{"resumable": False}, {"reservation": "exclusive"}])
def test_a_job_that_cannot_resume_or_is_exclusive_never_moves(job):
    proposal = ask(checkerboard(job=job), 2)
    assert not proposal.moves and "only if it can resume" in proposal.reason


def test_the_switch_stops_all_moves():
    proposal = ask(checkerboard(optimize=False), 2)
    assert (proposal.moves, proposal.reason) == ((), "moves are switched off")


def test_nothing_moves_unless_the_gain_exceeds_the_cost():
    layout = checkerboard()
    declined = ask(layout, 2, wait_s=30)
    assert declined.reason == "moving 1 job would cost 240 device-seconds and save 240"
    assert not declined.moves and ask(layout, 2, wait_s=31).moves


def test_a_job_that_has_moved_stays_for_a_while():
    layout = Layout("v5e-16")
    layout.start("nomad", on=["host-0"])
    layout.start("rock", on=["host-3"], resumable=False)
    layout.make(ask(layout, 2))
    layout.revoke("rock")
    layout.free("rock")
    layout.start("stone", on=["host-0"], resumable=False)
    layout.restart()
    assert not ask(layout, 2).moves
    layout.turn(after=600)
    assert [move.job_id for move in ask(layout, 2).moves] == ["nomad"]


def test_moves_that_wait_for_others_come_in_waves():
    layout = Layout("v5e-32")
    layout.start("pair", 2, on=["host-0", "host-2"])
    layout.start("rock", on=["host-4"], resumable=False)
    layout.start("single", on=["host-5"])
    waves = []
    while not layout.fleet.fits(Need(), 4):
        proposal = ask(layout, 4)
        waves.append([(move.job_id, names(move.shares)) for move in proposal.moves])
        assert proposal.moves
        layout.make(proposal)
    assert waves == [[("single", ["host-6"])], [("pair", ["host-5", "host-7"])]]


def test_hosts_with_no_grid_are_cleared_too():
    layout = Layout([HostInfo(name, 4) for name in "abc"])
    layout.start("wide", 2, on="ab", devices_per_worker=2)
    layout.start("narrow", on="c", devices_per_worker=2, resumable=False)
    (move,) = ask(layout, 1).moves
    assert (move.job_id, sorted(names(move.shares))) == ("wide", ["b", "c"])


@settings(max_examples=60, deadline=None)
@given(st.lists(st.sampled_from([1, 2, 4, 4, 8, 16]), min_size=8, max_size=30), st.data())
def test_moves_open_any_box_that_the_free_chips_could_fill(sizes, data):
    layout = Layout("v5e-64", move_cost=0)
    for number, chips in enumerate(sizes):
        hosts = data.draw(st.sets(st.sampled_from(sorted(layout.hosts)), min_size=10))
        need, workers = Need(devices=min(chips, 4)), max(1, chips // 4)
        if shares := layout.fleet.find(need, workers, avoid=set(layout.hosts) - hosts):
            layout.place(f"j{number}", shares, spec(devices_per_worker=need.devices))
    workers = max((n for n in (1, 2, 4, 8) if 4 * n <= layout.fleet.free()), default=0)
    moved = []
    while workers and not layout.fleet.fits(Need(), workers):
        proposal = ask(layout, workers)
        assert proposal.moves
        moved += [move.job_id for move in proposal.moves]
        layout.make(proposal)
    assert len(moved) == len(set(moved))


def test_a_job_leaves_a_zone_that_stays_warm_and_does_not_come_back():
    layout = Layout("v5e-16", move_cost=10)
    layout.start("j", on=["host-0"])

    def warm(zone, seconds):
        events = [
            e
            for _ in range(seconds // 10)
            for e in layout.turn(Report(zone, ZoneReading(85)), after=10)
        ]
        return [event for event in events if isinstance(event, MovesProposed)]

    assert warm("zone-0", 100) == []
    (proposal,) = warm("zone-0", 100)
    assert proposal.reason == "moves out of zone zone-0, which has been warm for 1m50s"
    assert layout.fleet.info(proposal.moves[0].shares[0].host).zone == "zone-1"
    layout.make(proposal)
    assert warm("zone-1", 400) == []
