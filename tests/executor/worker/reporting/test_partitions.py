from podyard_executor.worker.reporting.partitions import PartitionTracker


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
