from podyard.client.partitions import merge_partitions
from podyard_proto.output import Partition, Partitions


def report(host, *partitions):
    """Each partition is its step, index, the indices that it depends on, and its three times."""
    made = (
        Partition(step, index, "complete", f"{host}/0", (), depends_on, *times)
        for step, index, depends_on, times in partitions
    )
    return Partitions(host=host, generation=1, partitions=tuple(made))


def times(*reports):
    return [(p.ready_at, p.started_at, p.ended_at) for p in merge_partitions(reports)]


def test_times_that_a_worker_saw_late_come_before_the_start_of_all_that_needed_them():
    late = report("a", (1, 2, (), (7, 8, 9)), (1, 1, (2,), (10, 11, 12)), (2, 2, (), (13, 14, 15)))
    prompt = report("b", (1, 0, (1,), (4, 5, 6)))
    assert times(late, prompt) == [(4, 5, 6), (5, 5, 5), (5, 5, 5), (13, 14, 15)]


def test_times_in_order_stay_and_missing_ones_are_not_made_up():
    first = report("a", (1, 0, (), (1, 2, 3)), (1, 1, (0,), (4, 5, None)))
    second = report("b", (1, 2, (1,), (6, 7, 8)), (1, 3, (2, 9), (7, None, None)))
    assert times(first, second) == [(1, 2, 3), (4, 5, None), (6, 7, 8), (7, None, None)]
