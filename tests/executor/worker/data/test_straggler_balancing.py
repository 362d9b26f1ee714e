import random

from podyard_executor.worker.data.straggler_balancing import Balancer


def changes(balancer, steps):
    return [list(balancer.counts) for costs in steps if balancer.observe(costs)]


def test_a_slow_device_gets_fewer_partitions_until_it_recovers():
    balancer = Balancer(12, 3)
    assert changes(balancer, [[0.02, 0.05, 0.02]] * 100) == [[5, 2, 5]]
    assert balancer.runs == [range(5), range(5, 7), range(7, 12)]
    assert changes(balancer, [[0.02, 0.02, 0.021]] * 200) == [[4, 4, 4]]


def test_even_the_slowest_device_keeps_one():
    assert changes(Balancer(8, 2), [[9.0, 0.01]] * 8) == [[1, 7]]


def test_noise_and_small_gains_change_nothing():
    rng = random.Random(0)
    noisy = [[0.02 * rng.choice([1, 1, 1.1, 3]) for _ in range(3)] for _ in range(2000)]
    assert changes(Balancer(12, 3), noisy) == []
    assert changes(Balancer(12, 3), [[0.02, 0.023, 0.02]] * 1000) == []
    assert changes(Balancer(12, 3), [[1e-5, 9e-5, 1e-5]] * 1000) == []
