from podyard_membership.jobs.worker_health import find_hung
from podyard_proto.hosts import WorkerReport


def hung(phase, phase_s):
    """With a peer that has waited 100 s in a collective, where a step may take 10 s."""
    workers = {
        "slow": WorkerReport(1, phase=phase, phase_s=phase_s, steps_taken=5),
        "waiting": WorkerReport(1, phase="reducing", phase_s=100, steps_taken=5),
    }
    found = find_hung(workers, progress_timeout=10, startup_timeout=1800)
    return found and found.hosts


def test_a_slow_snapshot_is_no_hang_while_it_lasts_or_just_after():
    assert hung("saving", 100) is None
    assert hung("computing", 0.1) is None
    assert hung("computing", 11) == ("slow",)


def test_a_snapshot_that_waits_for_a_frozen_host_does_not_hide_it():
    workers = {
        "frozen": WorkerReport(1, phase="computing", phase_s=11, silent_s=11, steps_taken=5),
        "waiting": WorkerReport(1, phase="saving", phase_s=11, steps_taken=5),
    }
    assert find_hung(workers, progress_timeout=10, startup_timeout=1800).hosts == ("frozen",)
