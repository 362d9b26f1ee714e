"""Evaluating the live model on held-out data, between two steps."""

from collections.abc import Callable, Sequence

import jax

from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.devices.sharding import MeshLayout
from podyard_executor.worker.forms.base import Metrics
from podyard_executor.worker.forms.map import aggregates
from podyard_executor.worker.forms.map.passes import Pass
from podyard_executor.worker.forms.map.traced import TracedMap
from podyard_executor.worker.state.arrays import PyTree
from podyard_proto.parsing import InvalidInput
from podyard_shared.programs import Step, Train


def trace(
    program: Train | Step, state_shapes: PyTree, seed: int, layout: MeshLayout | None = None
) -> list[TracedMap]:
    """Trace a program's evaluations. A sharded state comes with an abstract `layout`."""
    evaluations = []
    for name, evaluation in (program.evaluate or {}).items():
        try:
            traced = TracedMap(evaluation, state_shapes, seed, name, layout)
            for column in traced.columns:
                if not aggregates.is_metric(column):
                    raise InvalidInput(
                        f"its output {column.name!r} cannot join the metrics: aggregate it to "
                        "at most 16 numbers, or gather it in a Map job of its own"
                    )
        except InvalidInput as error:
            raise InvalidInput(f"evaluate[{name!r}]: {error}") from None
        evaluations.append(traced)
    return evaluations


def metric_names(evaluations: Sequence[TracedMap]) -> list[str]:
    """The metrics that these evaluations add to a step's."""
    return [name for e in evaluations for name in aggregates.Totals(e.columns).metrics(e.name)]


class Evaluator:
    """Runs a program's evaluations every so many steps, and after the last one."""

    def __init__(
        self,
        evaluations: Sequence[TracedMap],
        every: int | None,
        gang: Gang,
        make_pass: Callable[[TracedMap], Pass],
    ) -> None:
        self._evaluations, self._every = evaluations, every
        self._gang, self._make_pass = gang, make_pass
        #: The passes are built at first use, so that compiling them does not delay a recovery.
        self._passes: list[Pass] = []

    def due(self, finished: int, is_last: bool) -> bool:
        counted = self._every is not None and finished % self._every == 0
        return bool(self._evaluations) and (counted or is_last)

    def run(self, states: Sequence[list[jax.Array]], alive: Callable[[], None]) -> Metrics:
        """Make a whole pass for each evaluation. `states` is as for `Pass.compute`."""
        if not self._passes:
            self._passes = [self._make_pass(traced) for traced in self._evaluations]
            self._gang.barrier("first-evaluation")
        metrics: Metrics = {}
        for traced, data_pass in zip(self._evaluations, self._passes, strict=True):
            totals = aggregates.Totals(traced.columns)
            data_pass.start(range(traced.steps))
            for step in range(traced.steps + data_pass.lead):
                if step < traced.steps:
                    data_pass.compute(step, states)
                    data_pass.exchange(step, ())
                if step >= data_pass.lead:
                    for record in data_pass.finish(step - data_pass.lead).records:
                        totals.add(record)
                alive()
            metrics |= totals.metrics(traced.name)
            if traced.program.tolerate_failures:
                metrics[f"{traced.name}/failed_samples"] = float(totals.skipped)
        return metrics
