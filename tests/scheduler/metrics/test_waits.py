"""The histograms of waits and of the errors of start estimates."""

import pytest

from podyard_proto.inventory import HostInfo
from podyard_scheduler.metrics.waits import MeteredScheduler
from support.yard import Yard


def test_a_start_is_held_against_its_forecast():
    yard = Yard(hosts=0)
    yard.core = MeteredScheduler()
    yard.add(HostInfo("h0", 1, cpu_cores=8, memory_gb=32))
    first, second = yard.submit(estimate=100), yard.submit()
    told = yard.status(second).start_eta_s
    yard.wait(130)
    yard.finish(first)
    found = {s.name: s.value for family in yard.core.metrics(yard.now) for s in family.samples}
    assert (found["podyard_wait_seconds_count"], found["podyard_wait_seconds_sum"]) == (2, 130)
    assert found["podyard_estimate_error_seconds_sum"] == pytest.approx(abs(130 - told))
