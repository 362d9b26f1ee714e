"""Importing a job's program."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from podyard_executor.worker.forms.base import Plan
from podyard_executor.worker.forms.map.plan import plan_map
from podyard_executor.worker.forms.pipeline.plan import PipelinePlan
from podyard_executor.worker.forms.step.plan import StepPlan
from podyard_executor.worker.forms.train.plan import TrainPlan
from podyard_proto.job import JobSpec
from podyard_proto.parsing import InvalidInput, suggest
from podyard_shared.programs import Map, Pipeline, Step, Train

#: Each is called with the program, the seed and the memo.
_PLANS: dict[type, Callable[[Any, int, Path | None], Plan]] = {
    Train: TrainPlan,
    Map: plan_map,
    Step: StepPlan,
    Pipeline: PipelinePlan,
}
_FORMS = " or ".join(f"podyard.{form.__name__}" for form in _PLANS)


def load_plan(spec: JobSpec, memo: Path | None = None) -> Plan:
    """Import the program from the current folder, call it, and trace what it returns."""
    assert spec.program is not None
    module_name, _, path = spec.program.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        target = importlib.import_module(module_name.removesuffix(".py"))
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        here = [file.stem for file in Path().glob("*.py")][:20]
        hint = suggest(module_name, here) if here else "its workdir has no Python files"
        raise InvalidInput(
            f"program {spec.program}: No module named {error.name!r}; {hint}"
        ) from None
    for name in path.split("."):
        if not hasattr(target, name):
            functions = [n for n, _ in inspect.getmembers(target, inspect.isfunction)]
            raise InvalidInput(
                f"program {spec.program}: {module_name} has no {name!r}; {suggest(name, functions)}"
            )
        target = getattr(target, name)
    if not callable(target):
        raise InvalidInput(f"program {spec.program} must be a function that returns {_FORMS}")
    _check_params(spec, inspect.signature(target))
    program = target(**spec.params)
    form = next((form for form in _PLANS if isinstance(program, form)), None)
    if form is None:
        kind = type(program).__name__
        raise InvalidInput(f"program {spec.program} returned a {kind}, not a {_FORMS}")
    plan = _PLANS[form](program, spec.seed, memo)
    if (plan.steps or spec.steps) is None:
        raise InvalidInput(f"a {form.__name__} job needs `steps`")
    return plan


def _check_params(spec: JobSpec, signature: inspect.Signature) -> None:
    known = signature.parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in known.values())
    for name in spec.params:
        if name not in known and not takes_any:
            raise InvalidInput(
                f"program {spec.program} takes no parameter {name!r}; {suggest(name, known)}"
            )
    try:
        signature.bind(**spec.params)
    except TypeError as error:
        raise InvalidInput(f"program {spec.program}: {error}; set it under [params]") from None
