"""The list of forms: which plan a program gets, and which runner a plan gets."""

from pathlib import Path

import msgspec

from podyard_executor.worker.data import order_recipe
from podyard_executor.worker.data.batches import Batches
from podyard_executor.worker.data.streams.batches import StreamBatches
from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.forms import equinox_models, evaluation
from podyard_executor.worker.forms.base import Plan, Runner
from podyard_executor.worker.forms.map.plan import ReplicatedMapPlan, ShardedMapPlan
from podyard_executor.worker.forms.map.runner import ReplicatedMapRunner, ShardedMapRunner
from podyard_executor.worker.forms.pipeline.plan import PipelinePlan
from podyard_executor.worker.forms.pipeline.runner import PipelineRunner
from podyard_executor.worker.forms.step.plan import StepPlan
from podyard_executor.worker.forms.step.runner import StepRunner
from podyard_executor.worker.forms.train.plan import TrainPlan
from podyard_executor.worker.forms.train.runner import TrainRunner
from podyard_proto.job import JobSpec
from podyard_proto.parsing import InvalidInput
from podyard_shared.programs import Map, Pipeline, Step, Train

FORMS = Train, Map, Step, Pipeline
Program = Train | Map | Step | Pipeline


def make_plan(program: Program, seed: int, memo: Path | None = None) -> Plan:
    """Trace a program. `memo` is a file that spares later processes the tracing of `init`."""
    plan = _trace(equinox_models.adapt(program), seed, memo)
    _check_metric_names(plan)
    plan.hooks = tuple(getattr(program, "hooks", ()))
    recipe = plan.manifest.recipe | order_recipe.recipe(plan.batches)
    plan.manifest = msgspec.structs.replace(plan.manifest, recipe=recipe)
    return plan


def datasets_of(plan: Plan) -> dict[str, Batches | StreamBatches]:
    """All the data that a plan reads, each by the name that the program gave it."""
    evaluations = plan.evaluations if isinstance(plan, TrainPlan | StepPlan) else ()
    return {"data": plan.batches} | {f"evaluate[{e.name!r}].data": e.batches for e in evaluations}


def evaluated_metrics(plan: Plan) -> list[str]:
    """The names of the metrics that only the steps with an evaluation have."""
    evaluations = plan.evaluations if isinstance(plan, TrainPlan | StepPlan) else ()
    return evaluation.metric_names(evaluations)


def _check_metric_names(plan: Plan) -> None:
    """Raises `InvalidInput` if an evaluation's result would replace another metric."""
    names = set(plan.metric_names) if isinstance(plan, TrainPlan | StepPlan) else set()
    for name in evaluated_metrics(plan):
        if name in names:
            raise InvalidInput(
                f"an evaluation's result and another metric are both named {name!r}; rename one"
            )
        names.add(name)


def _trace(program: Program, seed: int, memo: Path | None) -> Plan:
    match program:
        case Train():
            return TrainPlan(program, seed, memo)
        case Map():
            return (ShardedMapPlan if program.mesh else ReplicatedMapPlan)(program, seed, memo)
        case Step():
            return StepPlan(program, seed, memo)
        case Pipeline():
            return PipelinePlan(program, seed, memo)


def make_runner(plan: Plan, spec: JobSpec, gang: Gang, executables: Executables) -> Runner:
    """Compile or load a plan's executables for this worker's devices."""
    match plan:
        case TrainPlan():
            return TrainRunner(plan, spec, gang, executables)
        case ReplicatedMapPlan():
            return ReplicatedMapRunner(plan, gang, executables)
        case ShardedMapPlan():
            return ShardedMapRunner(plan, gang, executables)
        case StepPlan():
            return StepRunner(plan, spec, gang, executables)
        case PipelinePlan():
            return PipelineRunner(plan, gang, executables)
    raise TypeError(f"no runner takes a {type(plan).__name__}")
