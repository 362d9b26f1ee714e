"""EASY backfill: later jobs start early only where they delay nobody."""

import pytest

from podyard_proto.inventory import HostInfo
from podyard_proto.scheduler import Allocated
from support.yard import Yard


@pytest.mark.parametrize("backfill", [True, False])
def test_backfill_uses_only_room_that_the_head_will_not_miss(backfill):
    yard = Yard(4, backfill=backfill)
    yard.submit(2, estimate=100)
    head = yard.submit(4)
    jobs = [yard.submit(), yard.submit(estimate=101), yard.submit(estimate=100)]
    assert yard.states(head, *jobs) == ["pending"] * 3 + ["running" if backfill else "pending"]


def test_a_backfilled_job_that_overruns_gives_way_if_it_can_resume():
    yard = Yard(2)
    first = yard.submit(estimate=100)
    head, liar = yard.submit(2), yard.submit(estimate=50, resumable=True)
    yard.wait(100)
    yard.finish(first)
    assert yard.states(head, liar) == ["running", "pending"]
    assert "overran its estimate" in yard.status(liar).reason


def test_a_whole_pod_job_starts_on_time_amid_small_ones_and_other_hardware_runs():
    yard = Yard(4)
    yard.add(HostInfo("gpu", 1, platform="gpu", kind="h100", pod="gpus"))
    small = {"estimate": 30, "resources": {"accelerator": "cpu"}}
    ends = {}
    for second in range(90):
        for job in [job for job, end in ends.items() if end == second]:
            yard.finish(job)
        if second == 20:
            whole = yard.submit(4, resources={"accelerator": "cpu"})
            reserved = 1000 + max(ends.values())
            assert yard.states(yard.submit(resources={"accelerator": "h100"})) == ["running"]
        if second % 8 == 0:
            yard.submit(**small)
        for event in yard.events(Allocated):
            if event.spec.estimate:
                ends.setdefault(event.job_id, second + 30)
        yard.wait(1)
    assert yard.status(whole).started_at == reserved
