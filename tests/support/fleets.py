"""Short ways to fill a `Fleet`."""

from podyard_proto.inventory import HostInfo
from podyard_proto.membership import HostChanged
from podyard_proto.telemetry import ZoneReading
from podyard_shared.shell.core import Report
from support.layout import Layout

WHOLE = (0, 1, 2, 3)


def cpus(count, chips=1, **info):
    return [HostInfo(f"h{n}", chips, **info) for n in range(count)]


def start(fleet, need, workers=1):
    shares = fleet.find(need, workers)
    fleet.take(shares)
    return shares


def busy_pod():
    layout = Layout("v5e-16")
    layout.start("wide", on=["host-0"])
    layout.start("small", on=["host-1"], devices_per_worker=1)
    layout.start("gone", on=["host-1"], devices_per_worker=2)
    layout.revoke("gone")
    layout.turn(HostChanged("host-3", "lost", "silent for 30s"), Report("zone-0", ZoneReading(84)))
    return layout
