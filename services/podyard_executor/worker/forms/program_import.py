"""Importing a job's program."""

import importlib
import inspect
import math
import sys
from fractions import Fraction
from importlib.machinery import PathFinder
from pathlib import Path

from podyard_executor.worker.data.streams.batches import StreamBatches
from podyard_executor.worker.forms import best
from podyard_executor.worker.forms.base import MOST_STEPS, Plan
from podyard_executor.worker.forms.registry import FORMS, evaluated_metrics, make_plan
from podyard_proto.job import JobSpec
from podyard_proto.parsing import InvalidInput, suggest
from podyard_shared import current_job

_FORM_NAMES = " or ".join(f"podyard.{form.__name__}" for form in FORMS)


def load_plan(spec: JobSpec, memo: Path | None = None) -> Plan:
    """Import the program from the current folder, call it, and trace what it returns."""
    with current_job.loading(spec):
        plan = _import_and_trace(spec, memo)
    fit_to_job(plan, spec)
    current_job.set_steps(plan.steps or spec.steps)
    return plan


def fit_to_job(plan: Plan, spec: JobSpec) -> None:
    """Turn `epochs` into steps. Raises `InvalidInput` if the job does not suit the program."""
    is_stream = isinstance(plan.batches, StreamBatches)
    if spec.epochs and plan.steps:
        raise InvalidInput("epochs: a Map makes one pass over its data; leave it out")
    if spec.epochs and is_stream:
        raise InvalidInput(
            "epochs needs data with a length; repeat the Stream in `make`, and give `steps` or "
            "let the job run until the stream ends"
        )
    if spec.epochs:
        samples = Fraction(str(spec.epochs)) * plan.batches.fingerprint.length
        plan.steps = math.ceil(samples / plan.manifest.recipe["batch_size"])
        if plan.steps > MOST_STEPS:
            raise InvalidInput(f"epochs: that is {plan.steps:,} steps, of {MOST_STEPS:,} at most")
    if spec.verify_every and is_stream:
        raise InvalidInput("verify_every needs data that any host can read again, not a Stream")
    if rule := spec.checkpoint.keep_best:
        best.check_metric(rule, [*plan.metric_names, *evaluated_metrics(plan)])


def _import_and_trace(spec: JobSpec, memo: Path | None) -> Plan:
    assert spec.program is not None
    module_name, _, path = spec.program.partition(":")
    _extend_import_path(module_name.partition(".")[0])
    # A module that parses the command line as it is imported must not find Podyard's own there.
    sys.argv = [module_name]
    try:
        target = importlib.import_module(module_name.removesuffix(".py"))
    except SystemExit as error:
        error.add_note("A program gets no command-line arguments; give it [params] instead.")
        raise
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
        raise InvalidInput(f"program {spec.program} must be a function that returns {_FORM_NAMES}")
    _check_params(spec, inspect.signature(target))
    program = target(**spec.params)
    form = next((form for form in FORMS if isinstance(program, form)), None)
    if form is None:
        kind = type(program).__name__
        raise InvalidInput(f"program {spec.program} returned a {kind}, not a {_FORM_NAMES}")
    plan = make_plan(program, spec.seed, memo)
    if not (plan.steps or spec.steps or spec.epochs or isinstance(plan.batches, StreamBatches)):
        raise InvalidInput(f"a {form.__name__} job needs `steps` or `epochs`")
    return plan


def _extend_import_path(package: str) -> None:
    """Let the program import from the current folder, and from a `src` folder in it."""
    here, src = Path.cwd(), Path.cwd() / "src"
    if src.is_dir() and str(src) not in sys.path:
        # Unless the program itself is there, a file in `src` must not hide an installed package.
        holds_program = PathFinder.find_spec(package, [str(src)]) is not None
        sys.path.insert(0 if holds_program else len(sys.path), str(src))
    if str(here) not in sys.path:
        sys.path.insert(0, str(here))


def _check_params(spec: JobSpec, signature: inspect.Signature) -> None:
    """Raises `InvalidInput` unless the job's `params` are arguments that its program takes."""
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
