import itertools
import types

import numpy as np
import pytest

import podyard
from podyard_executor.worker.data import fingerprint
from podyard_executor.worker.data.batches import Batches
from podyard_proto.hosts import Peer


class Computed:
    def __init__(self, item):
        self._item, self.reads = item, 0

    def __len__(self):
        return 10**12

    def __getitem__(self, index):
        self.reads += 1
        return self._item(index)


def batches_of(data, **options):
    return Batches(podyard.Step(init=None, step=None, data=data, batch_size=4096, **options), 0)


def compare(first, second, **options):
    store, peers = {}, [Peer("a", "", 0), Peer("b", "", 0)]
    for rank, data in enumerate((first, second)):
        gang = types.SimpleNamespace(
            rank=rank, peers=peers, set_key=store.__setitem__, wait_for_key=store.__getitem__
        )
        fingerprint.compare_with_rank_0(gang, {"data": batches_of(data, **options).fingerprint})


@pytest.mark.parametrize(
    ("first", "second", "how"),
    [
        (np.arange(9), np.arange(8), "it has 8 and 9 samples"),
        (np.arange(9), np.arange(9)[::-1], "the same indices"),
        (np.zeros(10**5), np.arange(10**5) // 90_000 * 1.0, "the same indices"),
        (Computed(lambda i: i % 5), Computed(lambda i: i % 7), "the same indices"),
    ],
)
def test_hosts_with_different_data_are_named(first, second, how):
    with pytest.raises(podyard.InvalidInput, match=f"data differs between b and a: {how}"):
        compare(first, second)


def test_a_random_transform_and_a_hosts_own_folder_are_no_difference():
    one, other = ([{"path": f"/{host}/1.png", "handle": object()}] for host in "ab")
    options = {"transform": lambda sample, rng: np.random.rand()}
    compare(one, other, **options)
    assert not batches_of(Computed(lambda i: i), **options).warnings()


@pytest.mark.parametrize("period", [2, 7, 16, 10**6])
def test_an_iterator_behind_an_index_is_warned_of(period):
    numbers = itertools.count()
    batches = batches_of(Computed(lambda _: next(numbers) % period))
    assert "twice gave different items" in batches.warnings()["unstable"]


def test_few_samples_are_read_of_any_dataset():
    data = Computed(lambda i: i % 5)
    batches_of(data)
    assert data.reads == 1 + 2 * fingerprint.STORED_SAMPLES
