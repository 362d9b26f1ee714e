"""What is offered of a pod whose chips are TPUs, where less is known to work than is emulated."""

import pytest
from msgspec.structs import replace

from podyard_layout.emulation import emulate
from podyard_shared.fleet import Need
from support.layout import Layout, names


def real(pod, pods=1, **changes):
    return [replace(i, platform="tpu", emulated=False, **changes) for i in emulate(pod, pods)]


def test_a_real_pod_is_used_whole_except_by_a_job_that_tests_its_parts():
    fleet = Layout(real("v5e-16", pods=2)).fleet
    assert fleet.sizes(Need()) == (4,)
    assert "podyard doctor --pod pod-0" in fleet.shortfall(Need(devices=1), 1).text
    trial = Need(pod="pod-1", try_parts=True)
    assert fleet.sizes(trial) == (1, 2, 4)
    assert {fleet.info(host).pod for host in names(fleet.find(trial, 2))} == {"pod-1"}
    assert "no host is in the pod 'west'" in fleet.shortfall(Need(pod="west"), 4).text


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ({"pods": [{"name": "pod-0", "whole_pod_only": False}]}, (1, 2, 4)),
        ({"whole_pod_only": False}, (1, 2, 4)),
        ({"whole_pod_only": False, "pods": [{"name": "pod-0", "whole_pod_only": True}]}, (4,)),
    ],
)
def test_a_setting_decides_for_every_job(settings, sizes):
    fleet = Layout(real("v5e-16"), **settings).fleet
    assert fleet.sizes(Need()) == fleet.sizes(Need(pod="pod-0", try_parts=True)) == sizes


def test_a_part_is_at_most_a_cube_and_only_whole_pods_are_joined_as_slices():
    fleet = Layout(real("v4-4x4x16", pods=2), whole_pod_only=False).fleet
    assert fleet.sizes(Need()) == (1, 2, 4, 8, 16, 64)
    assert fleet.sizes(Need(topology="4x4x4")) == (16,)
    assert fleet.sizes(Need(topology="2x2x1")) == (1,)
    assert fleet.sizes(Need(topology="4x4x16")) == (64, 128)
    assert "at most 4x4x4" in fleet.shortfall(Need(), 32).text
    assert Layout("v4-4x4x16").fleet.sizes(Need(topology="4x4x4")) == (16, 32, 48, 64)


def test_a_whole_pod_needs_no_coordinates_and_its_job_stays_when_they_come():
    *early, last = real("v5e-16", coordinates=None)
    layout = Layout(early, whole_pod_only=False)
    assert layout.fleet.sizes(Need()) == (1,)
    layout.join(last)
    assert layout.fleet.sizes(Need()) == (1, 4)
    assert "coordinates of 4 hosts are not known" in layout.fleet.shortfall(Need(), 2).text
    placed = layout.start("j", 4)
    assert (placed.geometry.shape, placed.geometry.host_bounds) == ((4, 4), (2, 2, 1))
    for info in reversed(real("v5e-16")):
        layout.join(info)
    assert layout.fleet.sizes(Need()) == (1, 2, 4)
    assert not layout.fleet.fits(Need(), 1)
    layout.restart()
