"""Fleets in the middle of an upgrade."""

import pytest

from podyard_proto import features
from podyard_proto.inventory import HostInfo, Software
from podyard_proto.layout import HostMapped
from support.yard import Yard

NEW = Software("0.1.0", "0.9.0", features.known())


def run(yard, software, *hosts):
    yard.add(*(HostInfo(host, 1, software=software) for host in hosts))


@pytest.mark.parametrize(
    "other", [None, Software("0.1.0", "0.8.0", NEW.features), Software("0.1.0", "0.9.0")]
)
def test_a_gang_waits_for_hosts_that_are_alike(other):
    yard = Yard(hosts=0)
    run(yard, NEW, "a", "b")
    run(yard, other, "c")
    job = yard.submit(3)
    reason = yard.status(job).reason
    assert "3 hosts that run the same Podyard and JAX (a, b: Podyard 0.1.0, JAX 0.9.0; c:" in reason
    run(yard, NEW, "c")
    assert yard.hosts(job) == ["a", "b", "c"]


def test_a_job_waits_for_an_executor_that_knows_its_fields_and_holds_up_nobody():
    yard = Yard(hosts=2)
    job, plain = yard.submit(project=True), yard.submit()
    assert yard.states(job, plain) == ["pending", "running"]
    reason = "needs an upgrade of h0, h1, where the executor does not know project"
    assert yard.status(job).reason == reason
    run(yard, NEW, "h1")
    assert yard.hosts(job) == ["h1"]
    run(yard, None, "h1")
    assert yard.hosts(job) == []


def test_neither_growth_nor_a_replacement_mixes():
    yard = Yard(hosts=3)
    run(yard, NEW, "new")
    job = yard.submit(elastic={"min_workers": 2, "max_workers": 4}, resumable=True)
    assert yard.hosts(job) == ["h0", "h1", "h2"]
    yard.lose("h0")
    assert yard.hosts(job) == ["h1", "h2"]
    yard.lose("h1")
    assert yard.hosts(job) == ["h2"]
    run(yard, NEW, "h0")
    assert sorted(yard.hosts(job)) == ["h0", "new"]


def test_a_job_leaves_a_host_that_comes_back_upgraded():
    yard = Yard(hosts=4)
    job = yard.submit(3)
    run(yard, NEW, "h1")
    assert yard.hosts(job) == ["h0", "h2", "h3"]
    run(yard, NEW, "h2")
    assert yard.hosts(job) != ["h0", "h2", "h3"]
    assert "run the same Podyard and JAX" in yard.status(job).reason


def test_a_job_on_a_cordoned_host_replaces_another_that_it_loses():
    yard = Yard(hosts=3)
    job = yard.submit(2)
    yard.tell(HostMapped(yard.infos["h0"], False, "cordoned", cordon="cordoned", keeps_jobs=True))
    assert yard.hosts(job) == ["h0", "h1"]
    yard.lose("h1")
    assert yard.hosts(job) == ["h0", "h2"]
