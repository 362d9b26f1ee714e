"""Readings from devices and zones: plain messages, never stored."""

from typing import Annotated

from msgspec import Meta

from podyard_proto.base import Count, Message, Value

Celsius = Annotated[float, Meta(ge=-100, le=300)]
#: 0 is full speed and 1 is stopped.
Throttle = Annotated[float, Meta(ge=0, le=1)]


class ChipReading(Value, frozen=True, omit_defaults=True):
    """`None` is what the chip does not tell. A TPU gives no temperature, and nothing while idle."""

    chip: Count
    duty_cycle_percent: float | None = None
    memory_used_gb: float | None = None
    memory_total_gb: float | None = None
    celsius: Celsius | None = None
    throttle: Throttle | None = None
    power_watts: float | None = None
    #: The worst of its links, from 0 (good) to 10 (dead).
    link_health: Count | None = None
    #: Uncorrected, since the driver loaded.
    memory_errors: Count | None = None


class Telemetry(Message, frozen=True, omit_defaults=True):
    """An executor's readings, on `subjects.telemetry(host)`."""

    chips: tuple[ChipReading, ...] = ()
    #: The hottest of the host's own sensors.
    celsius: Celsius | None = None


class ZoneReading(Message, frozen=True, omit_defaults=True):
    """From a site's own sensors, on `subjects.thermal(zone)`."""

    celsius: Celsius | None = None
    throttle: Throttle | None = None
