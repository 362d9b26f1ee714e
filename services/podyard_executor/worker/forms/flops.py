"""Counting a traced program's arithmetic, for model FLOP utilisation.

Only matrix products and convolutions count, as is usual. XLA's own estimate would not do: it counts
the body of a scan once, however many layers that stands for.
"""

from math import prod
from typing import Any

from jax.extend import core


def count(jaxpr: core.Jaxpr | core.ClosedJaxpr) -> float:
    """The floating-point operations in a traced program.

    The count is 0 if this release of JAX describes its operations in a way that is not known here,
    because no job should fail for the sake of a metric.
    """
    try:
        return _of_program(jaxpr)
    except (AttributeError, LookupError, TypeError, ValueError):
        return 0


def _of_program(jaxpr: core.Jaxpr | core.ClosedJaxpr) -> float:
    return sum(map(_of_equation, jaxpr.eqns), 0.0)


def _of_equation(equation: Any) -> float:
    """The argument is a `JaxprEqn`. JAX's types for it do not say that operands have shapes."""
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        depth = prod(equation.invars[0].aval.shape[axis] for axis in contracted)
        return float(2 * depth * equation.outvars[0].aval.size)
    if name == "conv_general_dilated":
        kernel = equation.invars[1].aval
        depth = kernel.size // max(1, kernel.shape[params["dimension_numbers"].rhs_spec[0]])
        # The gradient of a strided convolution spreads its input out with zeros.
        return float(2 * depth * equation.outvars[0].aval.size / prod(params["lhs_dilation"]))
    if name == "pallas_call":
        return float(params["cost_estimate"].flops) if params.get("cost_estimate") else 0.0
    inner = [_of_program(jaxpr) for jaxpr in core.jaxprs_in_params(params)]
    if name == "cond":
        return max(inner)
    if name == "scan":
        return float(params["length"] * sum(inner))
    if name == "shard_map":
        sizes = params["mesh"].shape
        return float(prod(sizes[axis] for axis in params.get("manual_axes", sizes)) * sum(inner))
    return sum(inner, 0.0)
