"""Layout, as the shell runs it."""

from podyard_layout import views
from podyard_layout.core import LayoutCore
from podyard_layout.ledger import State
from podyard_proto import subjects
from podyard_proto.layout_verbs import GetMap
from podyard_proto.telemetry import Telemetry, ZoneReading
from podyard_shared.shell.service import Service


def build(state: State | None = None) -> Service:
    core = LayoutCore(state)
    return Service(
        name="layout",
        core=core,
        follows=("scheduler", "membership"),
        verbs={"map": GetMap},
        feeds={
            subjects.telemetry(subjects.ANY): Telemetry,
            subjects.thermal(subjects.ANY): ZoneReading,
        },
        metrics=lambda: views.metrics(core.ledger),
        state=lambda: core.ledger.state,
        rebuild=build,
    )
