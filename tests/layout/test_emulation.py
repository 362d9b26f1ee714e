"""Requests on made-up pods."""

import pytest

from podyard_layout.emulation import emulate, round_up
from podyard_shared.fleet import Need
from support.layout import fleet_of


@pytest.mark.parametrize(
    ("pod", "asked", "granted"),
    [("v5e-256", 3, 4), ("v5e-256", 33, 64), ("v5e-256", 257, 512), ("v4-8192", 129, 192)],
)
def test_a_size_is_rounded_up_to_a_legal_shape(pod, asked, granted):
    resources, devices = round_up(pod, asked)
    fleet = fleet_of(emulate(pod, pods=2 if granted == 512 else 1))
    need = Need(devices=resources.devices_per_worker, topology=resources.topology)
    assert devices == granted == fleet.devices(fleet.find(need, resources.workers))
