"""A TPU host's readings. There is no temperature among them: libtpu gives none."""

import asyncio
import contextlib
import importlib.util
import logging
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from podyard_executor.hardware.base import GIB, Variables
from podyard_executor.processes.tool_process import NoAnswer, ToolProcess
from podyard_proto.inventory import HostInfo
from podyard_proto.telemetry import ChipReading

log = logging.getLogger(__name__)

_ANSWER_S = 30.0
_REST_AFTER_FAILURE_S = 300.0
_WORST_SCORE = 10
#: As in "tray1.chip3.ici0.int: 0", and "1-3" for the second device with a score of 3.
_LINK = re.compile(r"tray(\d+)\.chip(\d+)\.[^:]*:\s*(\d+)")
_THROTTLE = re.compile(r"(\d+)-(\d+)")
#: The SDK loads libtpu, which must neither take the host's lock nor ask the metadata service.
_ONLOOKER: Variables = {
    "TPU_SKIP_MDS_QUERY": "1",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_LOG_DIR": "disabled",
}


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


class Readings:
    def __init__(self, info: HostInfo, metrics_port: int) -> None:
        self._info = info
        ports = [metrics_port + chip for chip in range(info.chips)]
        self._samplers = _Sampler("tpu_info", {"ports": ports}), _Sampler("libtpu", {})

    async def read(self) -> list[ChipReading]:
        usage, health = await asyncio.gather(*(sampler.sample() for sampler in self._samplers))
        return by_chip(self._info, usage or [], health or {})

    async def close(self) -> None:
        await asyncio.gather(*(sampler.child.close() for sampler in self._samplers))


class _Sampler:
    def __init__(self, package: str, question: object) -> None:
        self.child = ToolProcess("tpu_telemetry", _ONLOOKER)
        self._package, self._question = package, question
        self._next_at = 0.0 if is_installed(package) else float("inf")

    async def sample(self) -> Any:
        if time.monotonic() >= self._next_at:
            try:
                return await self.child.ask(self._question, _ANSWER_S)
            except NoAnswer as error:
                log.warning(f"no readings from {self._package}", extra={"error": str(error)})
                self._next_at = time.monotonic() + _REST_AFTER_FAILURE_S
        return None


def by_chip(
    info: HostInfo,
    usage: Sequence[Mapping[str, Sequence[float]]],
    health: Mapping[str, Sequence[str]],
) -> list[ChipReading]:
    """`usage` has an entry for each chip: that of the worker whose first chip it is."""
    fields: list[dict[str, Any]] = [{} for _ in range(info.chips)]
    for first, worker in enumerate(usage):
        # Memory comes for each device; duty cycle does on v7x, but for each chip on v2 and v3.
        own = fields[first : first + len(worker.get("total", ())) // info.devices_per_chip]
        for chip, values in _dealt(own, worker.get("duty", ())):
            chip["duty_cycle_percent"] = fmean(values)
        for key in ("used", "total"):
            for chip, values in _dealt(own, worker.get(key, ())):
                chip[f"memory_{key}_gb"] = sum(values) / GIB
    throttles = sorted(_numbers(_THROTTLE, health.get("throttle", ())))
    for chip, values in _dealt(fields, [score for _, score in throttles]):
        chip["throttle"] = min(max(values) / _WORST_SCORE, 1.0)
    links = list(_numbers(_LINK, health.get("links", ())))
    places = sorted({(tray, chip) for tray, chip, _ in links})
    for tray, number, score in links:
        # Trays number their chips in their own way; their order is the best that is known.
        index = places.index((tray, number)) if len(places) == info.chips else number
        with contextlib.suppress(IndexError):
            fields[index]["link_health"] = max(fields[index].get("link_health", 0), score)
    return [ChipReading(index, **known) for index, known in enumerate(fields)]


def _dealt(
    chips: Sequence[dict[str, Any]], values: Sequence[float]
) -> Iterator[tuple[dict[str, Any], Sequence[float]]]:
    """Each chip with its equal share of the values; nothing if they cannot be shared so."""
    if chips and values and len(values) % len(chips) == 0:
        each = len(values) // len(chips)
        for index, chip in enumerate(chips):
            yield chip, values[index * each : (index + 1) * each]


def _numbers(pattern: re.Pattern[str], rows: Sequence[str]) -> Iterator[tuple[int, ...]]:
    matches = (pattern.fullmatch(row.strip()) for row in rows)
    return (tuple(map(int, found.groups())) for found in matches if found)
