from msgspec.structs import replace

from podyard_layout.emulation import emulate
from podyard_proto.inventory import HostInfo
from podyard_proto.membership import HostChanged, HostForgotten
from podyard_proto.telemetry import ChipReading, Telemetry, ZoneReading
from podyard_shared.shell.core import Reconnected, Report
from support.layout import Layout


def read(layout, celsius, zone="zone-0"):
    layout.turn(Report(zone, ZoneReading(celsius)))
    return layout.hosts["host-0"].heat


def chips(host, **reading):
    return Report(host, Telemetry((ChipReading(0), ChipReading(1, **reading))))


def test_a_zone_leaves_a_level_only_well_below_it():
    layout = Layout("v5e-16")
    heats = [read(layout, celsius) for celsius in (79, 80, 76, 90, 86, 84, 89, 74, 79)]
    assert heats == ["cool", "warm", "warm", "critical", "critical", "warm", "warm", "cool", "cool"]


def test_a_warm_zone_is_avoided_and_a_critical_one_is_drained():
    layout = Layout("v5e-16")
    read(layout, 85)
    assert layout.fleet.info(layout.start("j").shares[0].host).zone == "zone-1"
    assert layout.fleet.total() == 16
    read(layout, 95)
    unusable = {name: host.reason for name, host in layout.hosts.items() if not host.usable}
    assert unusable == dict.fromkeys(["host-0", "host-1"], "zone zone-0 is critical: 95 °C")


def test_a_drained_host_stays_drained_when_its_zone_cools():
    layout = Layout("v5e-16")
    read(layout, 95)
    layout.turn(HostChanged("host-0", "draining", "by ann"))
    read(layout, 50)
    assert (layout.hosts["host-0"].reason, layout.hosts["host-1"].usable) == ("by ann", True)


def test_a_stale_reading_is_unknown():
    layout = Layout("v5e-16")
    assert layout.hosts["host-0"].heat == "unknown"
    read(layout, 40)
    layout.turn(after=59)
    assert layout.hosts["host-0"].heat == "cool"
    layout.turn(after=2)
    assert (layout.hosts["host-0"].heat, layout.hosts["host-0"].celsius) == ("unknown", None)


def test_a_hot_sensor_that_falls_silent_does_not_make_its_zone_cool():
    layout = Layout("v5e-16")
    layout.turn(chips("host-1", celsius=95))
    layout.turn(chips("host-0", celsius=40), after=61)
    assert layout.hosts["host-0"].heat == "unknown"
    layout.turn(chips("host-1", celsius=45))
    assert layout.hosts["host-0"].heat == "cool"


def test_a_critical_zone_stays_drained_through_a_restart_and_an_outage():
    layout = Layout("v5e-16")
    read(layout, 95)
    layout.restart()
    layout.turn(Reconnected(), after=600)
    assert not layout.hosts["host-0"].usable
    assert read(layout, 88) == "critical"


def test_a_throttled_tpu_heats_its_zone():
    layout = Layout("v5e-16")
    heats = []
    for throttle in (0, 0.3, 0.6, 0.45, 0):
        layout.turn(chips("host-1", throttle=throttle))
        heats.append(layout.hosts["host-0"].heat)
    assert heats == ["cool", "warm", "critical", "critical", "cool"]


def test_a_hosts_own_sensors_count_only_in_a_zone_that_an_operator_named():
    emulated = replace(emulate("v5e-4")[0], name="emulated")
    layout = Layout([HostInfo("laptop", 1), HostInfo("server", 1, zone="hall"), emulated])
    layout.turn(*(Report(name, Telemetry(celsius=97)) for name in layout.hosts))
    assert [name for name, host in layout.hosts.items() if not host.usable] == ["server"]


def test_steady_readings_and_strangers_write_nothing_to_the_log():
    layout = Layout("v5e-16")
    read(layout, 60)
    length = len(layout.log)
    for celsius in (61, 59, 62):
        read(layout, celsius)
    read(layout, 99, zone="nowhere")
    layout.turn(chips("nobody", celsius=99))
    assert len(layout.log) == length


def test_a_zone_is_forgotten_with_its_last_host():
    layout = Layout("v5e-16")
    read(layout, 85)
    layout.turn(HostForgotten("host-0"), HostForgotten("host-0"))
    assert layout.hosts["host-1"].heat == "warm"
    layout.turn(HostForgotten("host-1"))
    layout.restart()
    assert (layout.core.ledger.state.zones, layout.fleet.total()) == ({}, 8)
    layout.join(*emulate("v5e-16")[:2])
    assert (layout.hosts["host-0"].heat, layout.start("j", 4).geometry.shape) == ("unknown", (4, 4))
