"""Letting a program take and return whole Equinox models; see `state.equinox_static`."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

from podyard_executor.worker.state import equinox_static
from podyard_executor.worker.state.arrays import PyTree
from podyard_proto.parsing import InvalidInput
from podyard_shared.programs import Map, Pipeline, Step, Train

Program = Train | Step | Pipeline | Map
Function = Callable[..., PyTree]


def adapt(program: Program) -> Program:
    """The same program, in which a state is nothing but arrays outside the user's functions."""
    if "equinox" not in sys.modules:
        return program
    # Parameters are floats, so a whole number among them can only be a constant.
    traced = (float,) if isinstance(program, Train | Pipeline) else (float, int)
    hide = functools.partial(equinox_static.hide, traced=traced)
    changes: dict[str, Any] = {}
    if init := program.init:
        changes["init"] = lambda *arguments: hide(init(*arguments))
    if evaluate := getattr(program, "evaluate", None):
        changes["evaluate"] = {name: adapt(evaluation) for name, evaluation in evaluate.items()}
    match program:
        case Train(mutable=True):
            changes["loss"] = _advancing(_revealing(program.loss), hide, takes=1, returns=2)
        case Train():
            changes["loss"] = _revealing(program.loss)
        case Step():
            changes["step"] = _advancing(program.step, hide, takes=0, returns=0)
        case Pipeline():
            changes["stages"] = [_revealing(stage) for stage in program.stages]
        case Map():
            changes["fn"] = _revealing(program.fn)
    return dataclasses.replace(program, **changes)


def _revealing(function: Function) -> Function:
    """For a function whose first argument is a model."""
    return lambda model, *others: function(equinox_static.reveal(model), *others)


def _advancing(function: Function, hide: Function, *, takes: int, returns: int) -> Function:
    """For a function that takes a state and returns the next, at these places among others."""

    def advance(*arguments: PyTree) -> PyTree:
        state = arguments[takes]
        result = function(*arguments[:takes], equinox_static.reveal(state), *arguments[takes + 1 :])
        if not (isinstance(result, tuple | list) and len(result) > returns):
            return result  # The form says what is wrong with it.
        after = hide(result[returns])
        now = equinox_static.hidden_in(after)
        for path, value in equinox_static.hidden_in(state).items():
            if path in now and now[path] != value:
                raise InvalidInput(
                    f"state{path} changes from {value!r:.40} to {now[path]!r:.40}, but what is not "
                    "an array in an Equinox module is a constant; make it an array in init"
                )
        return (*result[:returns], after, *result[returns + 1 :])

    return advance
