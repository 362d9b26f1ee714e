from hypothesis import given
from hypothesis import strategies as st

from podyard_executor.worker.devices import sum_order


@given(st.integers(1, 70), st.data())
def test_any_number_of_devices_adds_in_the_same_order(partitions, data):
    def leaf(node):
        return node.start

    def pair(left, right):
        return left, right

    root = range(partitions)
    runs = sum_order.even_runs(partitions, data.draw(st.integers(1, partitions)))
    assert max(map(len, runs)) - min(map(len, runs)) <= 1
    sums = {
        n: sum_order.total(n, leaf, pair) for run in runs for n in sum_order.subtrees(root, run)
    }
    assert sum_order.total(root, sums.__getitem__, pair, sums) == sum_order.total(root, leaf, pair)
