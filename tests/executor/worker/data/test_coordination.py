import random
import threading

import pytest

from podyard_executor.worker.data.balance import Balancer
from podyard_executor.worker.data.prefetch import Prefetch, Priority, reader
from podyard_executor.worker.reporting.partitions import PartitionTracker


def test_the_next_step_is_read_before_an_evaluation_and_that_before_read_ahead():
    gate, served = threading.Event(), []
    reader().submit(gate.wait, Priority.HIGH)
    usual = reader().submit(lambda: served.append("default"))
    Prefetch(lambda step: served.append(f"evaluation {step}"), range(1), Priority.NORMAL)
    Prefetch(lambda step: served.append(f"step {step}"), range(9))
    last = reader().submit(lambda: None, Priority.LOW)
    gate.set()
    last.future.result(30)
    assert usual.priority is Priority.NORMAL
    assert served == ["step 0", "default", "evaluation 0", "step 1", "step 2"]


def test_an_error_is_raised_at_its_own_step():
    steps = Prefetch(lambda step: 1 // (2 - step), range(4))
    assert [steps.take(), steps.take()] == [0, 1]
    with pytest.raises(ZeroDivisionError):
        steps.take()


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


def test_a_partition_goes_from_ready_to_processing_to_complete():
    tracker = PartitionTracker(lambda step, index: [10 * step + index])
    for index in range(3):
        tracker.ready(4, index, "host-0/0", depends_on=range(index))
    tracker.processing(0)
    tracker.complete([0])
    tracker.processing(1)
    assert [(p.step, p.state, p.samples, p.depends_on) for p in tracker.report()] == [
        (5, "complete", (40,), ()),
        (5, "processing", (41,), (0,)),
        (5, "ready", (42,), (0, 1)),
    ]
