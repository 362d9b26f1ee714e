import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from podyard_executor.worker.data import shuffle


@given(st.integers(0, 2**32 - 1), st.integers(1, 300), st.integers(0, 10**6))
def test_every_epoch_takes_every_sample_once(seed, length, epoch):
    taken = shuffle.samples(seed, length, range(epoch * length, (epoch + 1) * length), shuffle=True)
    assert sorted(taken) == [(epoch, index) for index in range(length)]


def test_a_shuffle_is_even_and_differs_by_epoch_and_seed():
    taken = shuffle.samples(0, 5, range(5 * 4000), shuffle=True)
    orders = np.array([index for _, index in taken]).reshape(-1, 5)
    assert len(np.unique(orders, axis=0)) == 120
    assert np.all(np.abs(np.bincount(orders[:, 0]) - 800) < 100)
    assert shuffle.samples(1, 5, range(50), shuffle=True) != taken[:50]


def test_the_order_never_changes_between_releases():
    """A checkpoint that is resumed must go on with the samples that it would have had."""
    assert [index for _, index in shuffle.samples(7, 1000, range(6), shuffle=True)] == [
        540,
        743,
        955,
        635,
        909,
        831,
    ]


def test_the_longest_dataset_needs_no_list():
    indices = [index for _, index in shuffle.samples(0, 2**63 - 1, range(64), shuffle=True)]
    assert len(set(indices)) == 64
    assert 2**62 < max(indices) < 2**63 - 1


def test_without_shuffling_samples_wrap_around_in_order():
    assert shuffle.samples(3, 4, range(3, 6), shuffle=False) == [(0, 3), (1, 0), (1, 1)]
