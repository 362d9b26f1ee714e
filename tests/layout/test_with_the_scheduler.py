"""Both real cores together, in the simulator."""

from podyard.simulator import Pool, TraceJob, simulate
from podyard_shared.settings.cluster import ClusterSettings
from podyard_shared.settings.layout import LayoutSettings


def starts(jobs, **layout):
    settings = ClusterSettings(layout=LayoutSettings(**layout))
    result = simulate(jobs, Pool(pod="v5e-16"), settings, restart_cost=60)
    return {outcome.job.job_id: outcome.start_s for outcome in result.outcomes}, result.migrations


def checkerboard(first_end, second_end):
    """One job on each host; those on one diagonal end early. Then half the pod is asked for."""
    runtimes = (9000, first_end, second_end, 9000)
    hosts = [TraceJob(f"h{n}", n, runtime, 4) for n, runtime in enumerate(runtimes)]
    return [*hosts, TraceJob("half", 10, 100, 8)]


def test_a_move_starts_a_job_that_would_wait_for_hours():
    jobs = checkerboard(99, 198)
    assert starts(jobs)[0]["half"] == 200
    assert starts(jobs, optimize=False)[0]["half"] == 9000


def test_backfill_leaves_the_chips_that_a_move_will_need():
    started, moves = starts([*checkerboard(99, 198), TraceJob("long", 20, 5000, 4)])
    assert (started["half"], moves) == (200, 1)
    assert started["long"] == 300
