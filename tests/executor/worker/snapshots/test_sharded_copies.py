import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from podyard_executor.worker.snapshots import sharded_copies
from podyard_proto.hosts import Member, Peer
from podyard_proto.inventory import Share


def members(places):
    return [
        Member(Share(f"h{i}", (0,), slice=number), Peer(f"h{i}", "", 0), rack)
        for i, (rack, number) in enumerate(places)
    ]


@pytest.mark.parametrize(
    ("places", "held", "copied"),
    [
        ([(None, 0)], [0], [[]]),
        ([(None, 0)] * 3, [0, 1, 2], [[2], [0], [1]]),
        ([(None, 0)] * 3, [0, 0, 0], [[], [], []]),
        ([("a", 0), ("a", 0), ("b", 0), ("b", 0)], [0, 1, 2, 3], [[2], [3], [0], [1]]),
        ([("a", 0), ("a", 0), ("a", 0), ("b", 0)], [0, 1, 2, 3], [[3], [], [], [0, 1, 2]]),
        ([(None, 0), (None, 0), (None, 1), (None, 1)], [0, 1, 0, 1], [[], [], [], []]),
        ([(None, 0), (None, 0), (None, 1), (None, 1)], [0, 0, 1, 1], [[1], [], [0], []]),
    ],
)
def test_a_copy_goes_to_another_rack_or_slice(places, held, copied):
    assert sharded_copies.assign(members(places), held) == copied


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 2)), min_size=2, max_size=24))
def test_no_part_is_on_one_host_alone(places):
    copied = sharded_copies.assign(members(places), range(len(places)))
    assert sorted(part for own in copied for part in own) == list(range(len(places)))
    assert all(rank not in own and len(own) <= 3 for rank, own in enumerate(copied))


def test_another_pod_is_farther_than_another_slice_and_rack_of_the_same():
    placed = members([("a", 0), ("b", 1), ("a", 2), ("b", 3)])
    in_pods = [structs.replace(m, pod=pod) for m, pod in zip(placed, "ppqq", strict=True)]
    assert sharded_copies.assign(in_pods, range(4)) == [[3], [2], [1], [0]]
    # Twins on two slices of one pod are lost together, so their part still needs a copy.
    assert sharded_copies.assign(in_pods, [0, 0, 1, 1]) == [[], [1], [], [0]]
