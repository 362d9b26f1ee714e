"""From readings to each zone's heat. Readings are not stored; only the changes that they cause."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from podyard_proto.inventory import Heat, HostInfo
from podyard_proto.layout import ZoneChanged
from podyard_proto.parsing import format_duration
from podyard_proto.telemetry import Telemetry, ZoneReading
from podyard_shared.settings.layout import ThermalSettings

#: A change of temperature within one level is logged once it is this large.
STEP_CELSIUS = 3.0
#: For this many times `stale_after`, a sensor that was hot and fell silent keeps its zone from
#: counting as cool, whatever the others read.
_SILENT_HOT_SENSOR_FACTOR = 10
_LEVELS: tuple[Heat, ...] = ("cool", "warm", "critical")


class _Reading(NamedTuple):
    """The latest reading of one sensor, and when it came."""

    time: float
    celsius: float | None
    throttle: float | None


def host_reading(info: HostInfo, telemetry: Telemetry) -> ZoneReading:
    """The worst of a host's readings.

    Besides its chips, the host's own sensor counts only if an operator put it in a zone, because a
    laptop's CPU is at 95 degrees when nothing is wrong.
    """
    celsius = [chip.celsius for chip in telemetry.chips]
    if info.zone and not info.emulated:
        celsius.append(telemetry.celsius)
    return ZoneReading(_worst(celsius), _worst([chip.throttle for chip in telemetry.chips]))


class ZoneMonitor:
    """Keeps each zone's latest readings, and says when its heat has changed."""

    def __init__(self) -> None:
        #: The latest readings by zone, then by host; "" stands for the zone's own sensor.
        self._readings: dict[str, dict[str, _Reading]] = {}
        self._listening_since: float | None = None

    def listen(self, now: float) -> None:
        """Count silence from now, because earlier readings may have been missed."""
        self._listening_since = now

    def note(self, zone: str, source: str, reading: ZoneReading, now: float) -> None:
        if reading.celsius is not None or reading.throttle is not None:
            sources = self._readings.setdefault(zone, {})
            sources[source] = _Reading(now, reading.celsius, reading.throttle)

    def changes(
        self, zones: Mapping[str, ZoneChanged], limits: ThermalSettings, now: float
    ) -> Iterator[ZoneChanged]:
        """An event for each zone whose heat or temperature is no longer what `zones` says."""
        if self._listening_since is None:
            self._listening_since = now
        heard_enough = now - self._listening_since >= limits.stale_after
        known = (name for name, zone in zones.items() if zone.heat != "unknown")
        for name in sorted({*self._readings, *known}):
            old = zones.get(name) or ZoneChanged(name, "unknown", None, "", now)
            new = self._judge(old, limits, now)
            if new.heat == "unknown" and not heard_enough:
                continue
            if new.heat != old.heat or _differs(old.celsius, new.celsius):
                yield new

    def _judge(self, old: ZoneChanged, limits: ThermalSettings, now: float) -> ZoneChanged:
        fresh, doubt = [], False
        sources = self._readings.get(old.zone, {})
        for source, reading in list(sources.items()):
            if now - reading.time <= limits.stale_after:
                fresh.append(reading)
            elif now - reading.time <= _SILENT_HOT_SENSOR_FACTOR * limits.stale_after:
                doubt |= _heat(reading.celsius, reading.throttle, "cool", limits) != "cool"
            else:
                del sources[source]
        if not sources:
            self._readings.pop(old.zone, None)
        celsius, throttle = _worst([r.celsius for r in fresh]), _worst([r.throttle for r in fresh])
        heat = _heat(celsius, throttle, old.heat, limits)
        if not fresh or (doubt and heat == "cool"):
            reason = f"zone {old.zone} has had no reading for {format_duration(limits.stale_after)}"
            return ZoneChanged(old.zone, "unknown", None, reason, now)
        read = [] if celsius is None else [f"{celsius:.0f} °C"]
        read += [f"throttled by {throttle:.0%}"] if throttle or not read else []
        reason = f"zone {old.zone} is {heat}: {', '.join(read)}"
        return ZoneChanged(old.zone, heat, celsius, reason, now)


def _heat(
    celsius: float | None, throttle: float | None, was: Heat, limits: ThermalSettings
) -> Heat:
    """The level of a reading, with hysteresis: a level that `was` reached has a lower threshold."""
    reached = _LEVELS.index(was) if was in _LEVELS else 0
    heat: Heat = "cool"
    for level, degrees, share in (
        (1, limits.warm_celsius, limits.warm_throttle),
        (2, limits.critical_celsius, limits.critical_throttle),
    ):
        if reached >= level:
            degrees -= limits.hysteresis_celsius
            share -= limits.hysteresis_throttle
        if (celsius is not None and celsius >= degrees) or (throttle or 0) >= share:
            heat = _LEVELS[level]
    return heat


def _worst(values: list[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)


def _differs(old: float | None, new: float | None) -> bool:
    if old is None or new is None:
        return old is not new
    return abs(old - new) >= STEP_CELSIUS
