"""Telling a step that diverged from one that the optimizer skipped.

A loss that is not finite need not end a job: `optax.apply_if_finite` and loss scaling drop such a
step and go on. So the job fails only if the step would spoil its state, if it was not dropped, or
if it has done nothing but drop steps for a long time.
"""

import math
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from jax.extend import core

from podyard_executor.worker.exit_reasons import WorkerFault

#: A job has diverged once its loss is not finite in more steps than this, one after another.
MOST_SKIPS = 100


def stays_finite(before: Sequence[jax.Array], after: Sequence[jax.Array]) -> jax.Array:
    """Whether no value has become NaN or infinite. An infinity that was there may stay."""
    return _all(
        jnp.all(jnp.isfinite(new) | (new == old)) for old, new in _written_floats(before, after)
    )


def leaves_some_unchanged(before: Sequence[jax.Array], after: Sequence[jax.Array]) -> jax.Array:
    """Whether a step computed any float array to be just what it was, as a skipped step does."""
    return ~_all(jnp.any(new != old) for old, new in _written_floats(before, after))


def all_finite(arrays: Iterable[jax.Array]) -> jax.Array:
    return _all(jnp.all(jnp.isfinite(array)) for array in arrays)


def tests_any_of(jaxpr: core.Jaxpr, inputs: Iterable[core.Var]) -> bool:
    """Whether a program makes a truth value out of these inputs, as it must to skip a step.

    A test anywhere in a call that depends on them counts, so it errs only towards yes.
    """
    dependent = set(inputs)
    for equation in jaxpr.eqns:
        if any(isinstance(var, core.Var) and var in dependent for var in equation.invars):
            if _has_test(equation):
                return True
            dependent.update(equation.outvars)
    return False


def _has_test(equation: core.JaxprEqn) -> bool:
    inner = (each for jaxpr in core.jaxprs_in_params(equation.params) for each in jaxpr.eqns)
    is_test = any(getattr(var.aval, "dtype", None) == jnp.bool_ for var in equation.outvars)
    return is_test or any(map(_has_test, inner))


class Skips:
    """Counts the steps that a job's optimizer has skipped in this generation."""

    def __init__(self) -> None:
        self._in_a_row = 0
        self._first: int | None = None

    @property
    def may_skip(self) -> bool:
        """Whether one more skipped step would still be no divergence."""
        return self._in_a_row < MOST_SKIPS

    @property
    def warnings(self) -> dict[str, str]:
        if self._first is None:
            return {}
        # The text has no count, so that the job's status does not change at every such step.
        text = f"the optimizer has skipped steps that were not finite, such as step {self._first}"
        return {"skipped steps": text}

    def note(self, step: int, *, skipped: bool) -> None:
        self._in_a_row = self._in_a_row + 1 if skipped else 0
        if skipped and self._first is None:
            self._first = step + 1

    def fault(self, step: int, loss: float, otherwise: str = "the update") -> WorkerFault:
        """The error for a step that diverged. If the loss is finite, `otherwise` was not."""
        what = otherwise if math.isfinite(loss) else f"the loss ({loss})"
        also = "" if self.may_skip else f", and the {MOST_SKIPS} steps before it were skipped"
        return WorkerFault("diverged", f"{what} of step {step + 1} is non-finite{also}")


def _written_floats(
    before: Sequence[jax.Array], after: Sequence[jax.Array]
) -> list[tuple[jax.Array, jax.Array]]:
    return [
        (old, new)
        for old, new in zip(before, after, strict=True)
        if new is not old and old.size and jnp.issubdtype(old.dtype, jnp.inexact)
    ]


def _all(conditions: Iterable[jax.Array]) -> jax.Array:
    return jnp.all(jnp.array([True, *conditions]))
