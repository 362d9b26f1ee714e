"""Which jobs have Prometheus series."""

from podyard_scheduler.metrics import jobs as job_metrics
from support.scheduler_reports import PROGRAM, end, report, scrape
from support.yard import Yard


def test_a_jobs_series_outlive_it_for_a_while_and_are_then_removed():
    yard = Yard()
    job = yard.submit(1, **PROGRAM)
    yard.wait(10)
    report(yard, job, 8, startup_s=2, productive_s=8)
    yard.wait(30)
    assert scrape(yard)["podyard_job_step_age_seconds", job] == 30
    end(yard, job, "finished", step=100, startup_s=2, productive_s=38)
    yard.finish(job)
    yard.wait(job_metrics.LINGER_S - 1)
    assert scrape(yard)["podyard_job_time_seconds", job, "productive"] == 38
    assert ("podyard_job_step_age_seconds", job) not in scrape(yard)
    yard.wait(2)
    assert not [key for key in scrape(yard) if job in key]


def test_only_so_many_jobs_have_series_and_a_stuck_one_is_among_them(monkeypatch):
    monkeypatch.setattr(job_metrics, "LISTED", 2)
    yard = Yard(hosts=4)
    jobs = [yard.submit(1, **PROGRAM) for _ in range(7)]
    yard.wait(200)
    for job in jobs[:3]:
        report(yard, job, 5, productive_s=5)
    found = scrape(yard)
    assert {key[1] for key in found if key[0] == "podyard_job_info"} == {jobs[0], jobs[3]}
    assert found["podyard_jobs_unlisted",] == 2
    assert found["podyard_queue_longest_wait_seconds", "default"] == 200
