import collections

import pytest
from hypothesis import given
from hypothesis import strategies as st

from podyard_membership.jobs.size_search import Goal, choose, needed_speed, useful_sizes

SIZES = range(1, 33)


def search(goal, speed, start=4, sizes=SIZES):
    """The sizes that a job goes through, and the last reason."""
    path, speeds = [start], {}
    for _ in range(2 * len(sizes) + 2):
        speeds[path[-1]] = speed(path[-1])
        choice = choose(goal, sizes, speeds, path[-1])
        if choice.workers == path[-1]:
            return path, choice.reason
        path.append(choice.workers)
    raise AssertionError(f"it never settled: {path}")


def peaks_at_12(size):
    return size / (1 + (size / 12) ** 4 / 3)


def test_throughput_grows_while_that_pays_and_then_goes_back():
    path, reason = search(Goal(), peaks_at_12)
    assert max(path) > 12
    assert path[-1] in (11, 12)
    assert reason.endswith("steps/s: no other size is faster")


def test_throughput_gives_back_hosts_that_add_nothing():
    assert search(Goal(), lambda size: min(size, 2.0))[0][-1] == 2


def test_throughput_looks_beyond_one_dip():
    assert search(Goal(), lambda size: size if size <= 4 else size * 0.4)[0][-1] == 32


@pytest.mark.parametrize(
    ("needed", "workers", "why"),
    [(0, 1, "no other size is cheaper"), (2.95, 9, "meets the deadline"), (99, 32, "the fastest")],
)
def test_cost_takes_the_cheapest_size_that_is_fast_enough(needed, workers, why):
    path, reason = search(Goal(3.6, needed), lambda size: size**0.5)
    assert path[-1] == workers
    assert why in reason
    assert f"costing {workers**0.5:.3g} per 1,000 steps" in reason


@given(
    st.lists(st.floats(0.1, 100), min_size=16, max_size=16),
    st.sampled_from([Goal(), Goal(1.0), Goal(1.0, 20.0)]),
    st.integers(1, 16),
)
def test_on_any_curve_the_search_ends_without_flapping(curve, goal, start):
    path, _ = search(goal, lambda size: curve[size - 1], start, range(1, 17))
    assert max(collections.Counter(path).values()) <= 3


def test_a_size_that_was_not_granted_is_not_asked_for_again():
    assert choose(Goal(), [1, 2, 4], {1: 1.0, 2: 2.0, 4: 0}, 2).workers == 2


def test_only_sizes_that_unload_the_fullest_worker_are_useful():
    assert useful_sizes(range(1, 65), 12) == [1, 2, 3, 4, 6, 12]


def test_the_needed_speed_rises_when_behind_and_never_falls():
    assert needed_speed(1000, 900, 1000, 100, 10) == 1
    assert needed_speed(1000, 20, 1000, 490, 10) == 2
