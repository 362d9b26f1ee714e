import pytest

from podyard_executor.worker.snapshots.interval import SnapshotInterval


def interval_s(stall_s, duration_s, failures=0, ran_s=0):
    interval = SnapshotInterval(failures, ran_s, now=1000)
    return interval.record(1000, 1000 + stall_s, 1000 + duration_s) - 1000


@pytest.mark.parametrize("failures", [0, 3, 40])
def test_no_other_interval_loses_less(failures):
    stall_s, ran_s = 0.5, 86_400

    def loss(every_s):
        return stall_s / every_s + every_s / 2 * (1 + failures) / ran_s

    best_s = interval_s(stall_s, 1, failures, ran_s)
    assert loss(best_s) < min(loss(best_s * 0.9), loss(best_s * 1.1))


def test_the_work_behind_a_snapshot_never_runs_all_the_time():
    assert interval_s(stall_s=0, duration_s=3) == pytest.approx(30)


def test_one_slow_snapshot_does_not_put_off_the_next():
    interval = SnapshotInterval(0, 0, now=0)
    interval.record(0, 0.001, 0.002)
    assert interval.record(1, 3, 4) < 4
