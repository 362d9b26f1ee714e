"""The answer to `queue`."""

from podyard_proto.job_verbs import Queues
from support.yard import Yard


def test_the_queue_verb():
    (empty,) = Yard(0).ask(Queues()).queues
    assert (empty.total_devices, empty.utilization, empty.eta_s) == (0, 1.0, None)
    yard = Yard(2)
    first, _, _ = yard.submit(2), yard.submit(2, estimate=100), yard.submit()
    yard.wait(40)
    yard.finish(first)
    yard.wait(10)
    (queue,) = yard.ask(Queues()).queues
    assert (queue.queue_depth, queue.running, queue.avg_wait_s, queue.eta_s) == (1, 1, 20, 90)
    assert (queue.available_devices, queue.total_devices, queue.utilization) == (0, 2, 1.0)
