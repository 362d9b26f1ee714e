"""Why a job does not fit."""

import pytest

from podyard_layout.emulation import emulate
from podyard_proto.layout import HostMapped
from podyard_shared.fleet import Need
from support.fleets import cpus, start
from support.layout import fleet_of


@pytest.mark.parametrize(
    ("need", "workers", "text"),
    [
        (Need(kind="v5p"), 1, "no host has 'v5p' devices; did you mean 'v5e'?"),
        (Need(kind="v5e"), 3, "it has 3 workers, and the legal sizes on v5e are 1, 2, 4"),
        (Need(kind="v5e", devices=2), 2, "(a slice of several hosts takes all their chips)"),
        (Need(kind="v5e", devices=3), 1, "no host can make a legal part of a host with 3 devices"),
        (Need(topology="8x8"), 16, "no v5e pod offers a slice of 8x8"),
        (Need(topology="2x2x2"), 2, "no pod has a grid with 2x2x2 slices"),
        (Need(kind="v5e", topology="3x3"), 1, "v5e has no topology 3x3; it has 1x1, 2x2, 2x4"),
        (Need(kind="v5e", percent=50), 1, "a TPU chip has one owner"),
        (Need(kind="cpu"), 3, "it needs 3 hosts, and the largest pod that suits has 2"),
        (Need(devices=16), 1, "it needs 16 devices a worker, and the largest host has 4"),
        (Need(cpu_cores=9), 1, "it needs 9 CPU cores, and the most on offer is 8"),
        (Need(group="lab"), 1, "no host is in the group 'lab'"),
    ],
)
def test_a_job_that_can_never_fit_is_told_why(need, workers, text):
    shortfall = fleet_of([*cpus(2, cpu_cores=8), *emulate("v5e-16")]).shortfall(need, workers)
    assert shortfall.resource == "never"
    assert text in shortfall.text


def test_a_job_that_must_wait_is_told_what_is_short():
    hosts = cpus(2, chips=4, cpu_cores=8)
    fleet = fleet_of(hosts)
    start(fleet, Need(devices=1, cpu_cores=6), 2)
    assert fleet.shortfall(Need(), 2).text == "needs 8 cpu devices; 6 free, 2 short"
    assert (
        fleet.shortfall(Need(devices=1, cpu_cores=3), 1).text
        == "needs 3 CPU cores a worker; 2 free, 1 short"
    )
    fleet.update(HostMapped(hosts[1], False, "lost"))
    assert fleet.shortfall(Need(), 2).text == "needs 2 cpu hosts; 1 usable, without h1"
