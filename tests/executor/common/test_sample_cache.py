import os
import pickle
import signal
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import podyard
from podyard_executor.common import sample_cache
from podyard_executor.common.sample_cache import SampleCache
from podyard_executor.worker.data import shuffle
from podyard_executor.worker.data.batches import Batches
from podyard_proto.job import Cache

#: A record of 100 bytes, with its share of the table.
EACH = 133


@pytest.fixture
def make():
    fds = []

    def make(policy, size, length=0):
        fds.append(sample_cache.create(Cache(policy, size / 1e9)))
        made = SampleCache(fds[-1], policy)
        made.lengths[0] = length
        return made, fds[-1]

    yield make
    for fd in fds:
        os.close(fd)


def hit_rate(held, indices):
    hits = 0
    for index in indices:
        if held.get(0, index) is None:
            held.put(0, index, bytes(100))
        else:
            hits += 1
    return hits / len(indices)


def epochs(length, first, stop):
    positions = range(first * length, stop * length)
    return [index for _, index in shuffle.samples(0, length, positions, shuffle=True)]


@settings(max_examples=40, deadline=None)
@given(
    st.sampled_from(["lru", "adaptive"]),
    st.lists(st.tuples(st.integers(0, 1), st.integers(0, 30), st.integers(0, 2500)), max_size=80),
)
def test_it_gives_back_what_was_put_and_keeps_to_its_size(policy, uses):
    fd = sample_cache.create(Cache(policy, 2100 / 1e9))
    held, offered = SampleCache(fd, policy), {}
    held.lengths[0] = 3
    for dataset, index, size in uses:
        if (found := held.get(dataset, index)) is None:
            offered[dataset, index] = os.urandom(size // (1 + index))
            held.put(dataset, index, offered[dataset, index])
        else:
            assert found == offered[dataset, index]
    usage = sample_cache.usage(fd)
    assert usage.hits + usage.misses == len(uses) and usage.bytes <= os.fstat(fd).st_size <= 2100
    os.close(fd)


@pytest.mark.parametrize("policy", ["lru", "adaptive"])
def test_data_that_fits_always_hits(make, policy):
    held, _ = make(policy, 505 * EACH, 500)
    assert hit_rate(held, epochs(500, 0, 1)) == 0
    assert hit_rate(held, epochs(500, 1, 4)) == 1


def test_only_adaptive_resists_epochs_of_twice_its_size(make):
    rates = {}
    for policy in "lru", "adaptive":
        held, _ = make(policy, 500 * EACH, 1000)
        hit_rate(held, epochs(1000, 0, 1))
        rates[policy] = hit_rate(held, epochs(1000, 1, 8))
    assert rates["adaptive"] > 0.49 and rates["lru"] < 0.25


def test_lru_keeps_what_is_in_use(make):
    held, _ = make("lru", 50 * EACH)
    assert hit_rate(held, [index for n in range(1, 501) for index in (0, n)]) == 499 / 1000


def test_adaptive_follows_a_host_to_other_samples(make):
    held, _ = make("adaptive", 101 * EACH, 200)
    hit_rate(held, range(100))
    hit_rate(held, list(range(100, 200)) * 8)
    assert hit_rate(held, range(100, 200)) == 1


def test_none_makes_no_cache():
    assert (
        sample_cache.create(Cache("none")) is None and sample_cache.create(Cache(size_gb=0)) is None
    )


WRITER = """
import itertools, sys
from podyard_executor.common.sample_cache import SampleCache
held = SampleCache(int(sys.argv[1]), "lru")
for n in itertools.count():
    if held.get(0, index := n * n % 199) is None:
        held.put(0, index, bytes([index]) * (200 * index))
    if n == 500:
        print(flush=True)
"""


def test_it_survives_a_writer_that_is_killed(make):
    held, fd = make("lru", 1_000_000)
    for _ in range(3):
        command = sys.executable, "-c", WRITER, str(fd)
        with subprocess.Popen(command, pass_fds=[fd], stdout=subprocess.PIPE) as writer:
            writer.stdout.readline()
            writer.send_signal(signal.SIGKILL)
        found = {index: data for index in range(199) if (data := held.get(0, index))}
        assert len(found) > 20
        assert all(data == bytes([index]) * (200 * index) for index, data in found.items())


class Counted:
    def __init__(self, wrap=lambda sample: sample):
        self.reads, self.wrap = 0, wrap

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.reads += 1
        return self.wrap(np.full(2, index, np.float32))


def batches_of(data, transform):
    return Batches(podyard.Map(fn=None, data=data, batch_size=8, transform=transform), 0, 1)


def test_it_sits_before_the_transform(make):
    def transform(sample, rng):
        sample += rng.random()
        return sample

    uncached = batches_of(Counted(), transform)
    expected = [uncached.read(epoch, range(8)) for epoch in range(3)]
    cached = batches_of(data := Counted(), transform)
    cached.samples.use_cache(make("lru", 100_000)[0])
    data.reads = 0
    np.testing.assert_array_equal([cached.read(epoch, range(8)) for epoch in range(3)], expected)
    assert data.reads == 8 and (expected[0] != expected[1]).all()


def test_a_sample_that_cannot_be_pickled_is_read_each_time(make):
    data = Counted(lambda sample: lambda: sample)
    with pytest.raises((pickle.PicklingError, AttributeError)):
        pickle.dumps(data[0])
    batches = batches_of(data, lambda sample, rng: sample())
    batches.samples.use_cache(make("lru", 100_000)[0])
    assert batches.read(1, range(8))[7, 0] == 7
