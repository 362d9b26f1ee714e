import pytest

from podyard_executor.common.tool_messages import HostHealth, WorkerUsage
from podyard_executor.hardware.tpu.readings import by_chip
from podyard_proto.inventory import HostInfo
from podyard_proto.telemetry import ChipReading

GIB = 2**30


def test_readings_go_to_the_chips_of_the_worker_that_gave_them():
    pair = WorkerUsage([90.0, 70.0], [GIB, 2 * GIB], [16 * GIB] * 2)
    idle = WorkerUsage()
    health = {
        "throttle": ["0-0", "1-3", "2-0", "3-10"],
        "links": ["tray1.chip3.ici0.int: 0", "tray1.chip3.ici1.int: 10", "tray1.chip0.ici0.int: 2"],
    }
    assert by_chip(HostInfo("h", 4), [idle, idle, pair, idle], HostHealth(**health)) == [
        ChipReading(0, throttle=0, link_health=2),
        ChipReading(1, throttle=0.3),
        ChipReading(2, 90, 1, 16, throttle=0),
        ChipReading(3, 70, 2, 16, throttle=1, link_health=10),
    ]


@pytest.mark.parametrize("duty", [[50.0], [40.0, 60.0]], ids=["v3", "v7x"])
def test_two_devices_make_one_chips_reading(duty):
    usage = WorkerUsage(duty, [GIB, GIB], [16 * GIB] * 2)
    assert by_chip(HostInfo("h", 1, devices_per_chip=2), [usage], HostHealth()) == [
        ChipReading(0, 50, 2, 32)
    ]


def test_rows_that_cannot_be_read_give_no_reading():
    health = {"throttle": ["0-1", "odd", "2-1"], "links": ["tray1.chip9.ici0.int: 1", "?"]}
    assert by_chip(HostInfo("h", 3), [WorkerUsage([1.0])], HostHealth(**health)) == list(
        map(ChipReading, range(3))
    )
