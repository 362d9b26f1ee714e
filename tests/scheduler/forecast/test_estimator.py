"""Start estimates: from known run times, from history, and with neither."""

import copy

import pytest

from podyard_proto.job import JobSpec, Resources
from podyard_scheduler.forecast import rollout
from podyard_scheduler.forecast.predictions import finish, forecast
from podyard_scheduler.reports.dry_run import dry_run
from support.yard import Yard


def waits(yard, *jobs):
    core = yard.core
    yard.estimator.adopt(core.index, finish(forecast(core.index, yard.now)), yard.now)
    statuses = [yard.status(job) for job in jobs]
    return [(s.start_eta_low_s, s.start_eta_s, s.start_eta_high_s) for s in statuses]


def test_with_no_history_the_rule_is_used():
    yard = Yard(1)
    _, first, second = (yard.submit() for _ in range(3))
    assert [middle for _, middle, _ in waits(yard, first, second)] == [420, 840]


def test_known_run_times_give_exact_starts_and_change_nothing():
    yard = Yard(2)
    first = yard.submit(estimate=100)
    jobs = [yard.submit(2, estimate=50), yard.submit(estimate=200)]
    jobs.append(yard.submit(2, after=[first, jobs[1]], estimate=10))
    yard.wait(30)
    before = copy.deepcopy(yard.core.state)
    assert waits(yard, *jobs) == [(70, 70, 70), (120, 120, 120), (320, 320, 320)]
    assert yard.status(jobs[0]).finish_eta_s == 120
    spec = JobSpec(command=("true",), estimate=5, resources=Resources(2))
    estimate = finish(dry_run(yard.core.index, yard.estimator, "ann", spec, yard.now))
    assert (estimate.start_eta_s, estimate.finish_eta_s) == (330, 335)
    assert "2 jobs ahead" in estimate.reason
    assert yard.core.state == before


def test_history_tells_how_long_like_jobs_run():
    yard = Yard(1)
    for seconds in range(500, 700, 10):
        job = yard.submit()
        yard.wait(seconds)
        yard.finish(job)
    _, first, second = (yard.submit() for _ in range(3))
    (low, middle, high), (_, later, _) = waits(yard, first, second)
    assert 300 < low < 600 < high < 1200
    assert (middle, later) == (pytest.approx(600, rel=0.15), pytest.approx(1200, rel=0.3))


def test_jobs_beyond_the_horizon_are_reckoned_from_the_pace_of_the_line():
    yard = Yard(1)
    jobs = [yard.submit(estimate=10) for _ in range(5)]
    waits(yard)
    late = [yard.submit(estimate=10) for _ in range(3)]
    assert [yard.status(job).start_eta_s for job in (jobs[-1], *late)] == [40, 50, 60, 70]
    assert len(rollout.Rollout(yard.core.index, yard.now, horizon=3).jobs) == 4
