"""Evaluating the live model on held-out data, between two steps."""

from collections.abc import Callable, Sequence
from typing import Any

from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.devices.sharding import MeshLayout
from podyard_executor.worker.forms.base import Metrics
from podyard_executor.worker.forms.map import aggregates, mesh_pass
from podyard_executor.worker.forms.map.passes import MapTask, Pass
from podyard_proto.parsing import InvalidInput


def trace(program: Any, like: Any, seed: int, layout: MeshLayout | None = None) -> list[MapTask]:
    """The evaluations of a `Train` or a `Step` whose live state has the shapes `like`."""
    tasks = []
    for name, evaluation in (program.evaluate or {}).items():
        try:
            task = MapTask(evaluation, like, seed, name)
            if layout:
                mesh_pass.describe(task, layout)
            else:
                task.trace(task.rows())
            for column in task.columns:
                if not aggregates.is_metric(column):
                    raise InvalidInput(
                        f"its output {column.name!r} cannot join the metrics: aggregate it to "
                        "at most 16 numbers, or gather it in a Map job of its own"
                    )
        except InvalidInput as error:
            raise InvalidInput(f"evaluate[{name!r}]: {error}") from None
        tasks.append(task)
    return tasks


class Evaluator:
    def __init__(
        self,
        tasks: Sequence[MapTask],
        every: int | None,
        last: int | None,
        gang: Gang,
        build: Callable[[MapTask], Pass],
    ) -> None:
        self._tasks, self._every, self._last = tasks, every, last
        self._gang, self._build = gang, build
        #: Built at first use, so that they do not delay a recovery.
        self._passes: list[Pass] = []

    def due(self, finished: int) -> bool:
        counted = self._every is not None and finished % self._every == 0
        return bool(self._tasks) and (counted or finished == self._last)

    def run(self, states: Sequence[list[Any]], alive: Callable[[], None]) -> Metrics:
        if not self._passes:
            self._passes = [self._build(task) for task in self._tasks]
            self._gang.barrier("first-evaluation")
        metrics: Metrics = {}
        for task, part in zip(self._tasks, self._passes, strict=True):
            totals = aggregates.Totals(task.columns)
            part.start(range(task.steps))
            for step in range(task.steps):
                part.compute(step, states)
                for record in part.exchange(step, ()).records:
                    totals.add(record)
                alive()
            metrics |= totals.metrics(task.name)
            if task.program.tolerate_failures:
                metrics[f"{task.name}/failed_samples"] = float(totals.skipped)
        return metrics
