"""A TPU host's readings. There is no temperature among them: libtpu gives none."""

import asyncio
import contextlib
import importlib.util
import logging
import re
import time
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any, Generic

from podyard_executor.common.tool_messages import HostHealth, ReadHealth, ReadUsage, WorkerUsage
from podyard_executor.hardware.base import GIB, Variables
from podyard_executor.processes.tool_process import Answer, NoAnswer, ToolProcess
from podyard_proto.inventory import HostInfo
from podyard_proto.telemetry import ChipReading

log = logging.getLogger(__name__)

_TIMEOUT_S = 30.0
_PAUSE_AFTER_FAILURE_S = 300.0
_WORST_SCORE = 10
#: A link and its score, as in "tray1.chip3.ici0.int: 0".
_LINK = re.compile(r"tray(\d+)\.chip(\d+)\.[^:]*:\s*(\d+)")
#: A device and its score, as in "1-3" for the second device with a score of 3.
_THROTTLE = re.compile(r"(\d+)-(\d+)")
#: The SDK loads libtpu, which must neither take the host's lock nor ask the metadata service.
_TOOL_VARIABLES: Variables = {
    "TPU_SKIP_MDS_QUERY": "1",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_LOG_DIR": "disabled",
}


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


class Readings:
    """The source of a TPU host's readings: two `tpu_telemetry` tools, for usage and for health."""

    def __init__(self, info: HostInfo, metrics_port: int) -> None:
        self._info = info
        ports = [metrics_port + chip for chip in range(info.chips)]
        self._usage = _Poller("tpu_info", ReadUsage(ports), list[WorkerUsage])
        self._health = _Poller("libtpu", ReadHealth(), HostHealth)

    async def read(self) -> list[ChipReading]:
        usage, health = await asyncio.gather(self._usage.poll(), self._health.poll())
        return by_chip(self._info, usage or [], health or HostHealth())

    async def close(self) -> None:
        await asyncio.gather(self._usage.tool.close(), self._health.tool.close())


class _Poller(Generic[Answer]):
    """Asks a tool one question again and again, if the `package` that it needs is installed."""

    def __init__(
        self, package: str, question: ReadUsage | ReadHealth, answer_type: type[Answer]
    ) -> None:
        self.tool: ToolProcess[Answer] = ToolProcess("tpu_telemetry", answer_type, _TOOL_VARIABLES)
        self._package, self._question = package, question
        self._next_at = 0.0 if is_installed(package) else float("inf")

    async def poll(self) -> Answer | None:
        """`None` if there is no answer. After a failure, the tool is left alone for a while."""
        if time.monotonic() >= self._next_at:
            try:
                return await self.tool.ask(self._question, _TIMEOUT_S)
            except NoAnswer as error:
                log.warning(f"no readings from {self._package}", extra={"error": str(error)})
                self._next_at = time.monotonic() + _PAUSE_AFTER_FAILURE_S
        return None


def by_chip(info: HostInfo, usage: Sequence[WorkerUsage], health: HostHealth) -> list[ChipReading]:
    """Sorts what libtpu tells into one reading for each chip.

    `usage[n]` is from the worker whose first chip is number n, and is empty if there is none.
    """
    fields: list[dict[str, Any]] = [{} for _ in range(info.chips)]
    for first, worker in enumerate(usage):
        # Memory comes for each device; duty cycle does on v7x, but for each chip on v2 and v3.
        own = fields[first : first + len(worker.total_bytes) // info.devices_per_chip]
        for chip, values in _split_evenly(own, worker.duty_percent):
            chip["duty_cycle_percent"] = fmean(values)
        for chip, values in _split_evenly(own, worker.used_bytes):
            chip["memory_used_gb"] = sum(values) / GIB
        for chip, values in _split_evenly(own, worker.total_bytes):
            chip["memory_total_gb"] = sum(values) / GIB
    throttles = sorted(_numbers(_THROTTLE, health.throttle))
    for chip, values in _split_evenly(fields, [score for _, score in throttles]):
        chip["throttle"] = min(max(values) / _WORST_SCORE, 1.0)
    links = list(_numbers(_LINK, health.links))
    places = sorted({(tray, chip) for tray, chip, _ in links})
    for tray, number, score in links:
        # Trays number their chips in their own way; their order is the best that is known.
        index = places.index((tray, number)) if len(places) == info.chips else number
        with contextlib.suppress(IndexError):
            fields[index]["link_health"] = max(fields[index].get("link_health", 0), score)
    return [ChipReading(index, **known) for index, known in enumerate(fields)]


def _split_evenly(
    chips: Sequence[dict[str, Any]], values: Sequence[float]
) -> Iterator[tuple[dict[str, Any], Sequence[float]]]:
    """Each chip with its equal share of the values; nothing if they cannot be shared so."""
    if chips and values and len(values) % len(chips) == 0:
        each = len(values) // len(chips)
        for index, chip in enumerate(chips):
            yield chip, values[index * each : (index + 1) * each]


def _numbers(pattern: re.Pattern[str], rows: Sequence[str]) -> Iterator[tuple[int, ...]]:
    """The numbers in each row that matches. Other rows are skipped."""
    matches = (pattern.fullmatch(row.strip()) for row in rows)
    return (tuple(map(int, found.groups())) for found in matches if found)
