"""Putting together what each of a job's workers reports of its partitions and stages."""

import graphlib
import math
from collections.abc import Iterable

import msgspec

from podyard_proto.output import Partition, Partitions, Stage


def merge_partitions(reports: Iterable[Partitions]) -> list[Partition]:
    """Every partition by step and index, with no time later than the start of one that needs it.

    A worker notes a time when it sees the result, and its devices may have passed that on by then.
    """
    found = sorted(
        (partition for report in reports for partition in report.partitions),
        key=lambda partition: (partition.step, partition.index),
    )
    needs = {(p.step, p.index): [(p.step, index) for index in p.depends_on] for p in found}
    started_at = {(p.step, p.index): p.started_at for p in found if p.started_at is not None}
    needed_at: dict[tuple[int, int], float] = {}
    for key in reversed(list(graphlib.TopologicalSorter(needs).static_order())):
        moment = min(started_at.get(key, math.inf), needed_at.get(key, math.inf))
        for earlier in needs.get(key, ()):
            needed_at[earlier] = min(moment, needed_at.get(earlier, math.inf))
    return [_no_later_than(needed_at.get((p.step, p.index), math.inf), p) for p in found]


def merge_stages(reports: Iterable[Partitions]) -> list[Stage]:
    """Every stage by index, with its devices on all workers."""
    found: dict[int, Stage] = {}
    for report in reports:
        for stage in report.stages:
            others = found[stage.index].devices if stage.index in found else ()
            found[stage.index] = Stage(stage.index, stage.state, others + stage.devices)
    return [found[index] for index in sorted(found)]


def _no_later_than(moment: float, partition: Partition) -> Partition:
    times = {name: getattr(partition, name) for name in ("ready_at", "started_at", "ended_at")}
    capped = {name: min(time, moment) for name, time in times.items() if time is not None}
    return msgspec.structs.replace(partition, **capped)
