"""Evaluates a schedule at a step of any type, concrete or traced."""

from collections.abc import Callable
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer, eval_jaxpr
from jax.extend.core import JaxprEqn
from jax.typing import ArrayLike

Schedule = Callable[[Any], ArrayLike]

RATE_TOLERANCE = 1e-6  # The float32 rounding error allowed beyond a rate's bounds.


class BuiltinSchedule:
    """The base class of jaxdrop's schedules, which accept a step of any dtype and magnitude."""

    __call__: Callable[..., Any]


def is_schedule(rate: object) -> TypeGuard[Schedule]:
    """Returns whether a rate is a function of the step.

    An array wrapper, such as an `nnx.Param`, counts as a number even if it is callable.
    """
    return callable(rate) and not hasattr(type(rate), "__jax_array__")


def widen_step(step: Any) -> Any:
    """Returns an array of steps with at least 32 bits, so that a schedule's constants fit."""
    if step.dtype.itemsize >= 4:
        return step
    return step.astype(np.int32 if jnp.issubdtype(step.dtype, jnp.integer) else np.float32)


def evaluate_schedule(schedule: Schedule, step: Any) -> Any:
    """Returns `schedule(step)`, which is the same for every integer type of `step`.

    Other libraries' schedules get a signed step, since `step - boundary` underflows if unsigned.
    """
    if hasattr(type(step), "__jax_array__") and not isinstance(step, Array):  # An nnx.Variable.
        step = step.__jax_array__()
    if not isinstance(step, Tracer):
        with jax.ensure_compile_time_eval():  # Under jit too, a static step gives a static rate.
            return schedule(_convert_concrete_step(step))
    if isinstance(schedule, BuiltinSchedule):
        return schedule(step)
    step = widen_step(step)
    if not jnp.issubdtype(step.dtype, jnp.unsignedinteger):
        return _call_with_safe_power(schedule, step)
    step = step.astype(int)  # Negative where it overflows.
    return jnp.where(step < 0, jnp.nan, _call_with_safe_power(schedule, jnp.maximum(step, 0)))


def _convert_concrete_step(step: Any) -> Any:
    if isinstance(step, int | float):
        return step
    if not jnp.issubdtype(step.dtype, jnp.integer):
        return widen_step(step)
    # JAX wraps an integer array that overflows int32, but never a Python int.
    return int(step) if not step.ndim and int(step) >= 2**31 else step.astype(int)


def _call_with_safe_power(schedule: Schedule, step: Array) -> Any:
    """Returns `schedule(step)`, clamping each slightly negative base of a `pow` to 0.

    When compiled, `1 - step / steps` can round to -5e-8, so `optax.polynomial_schedule` with a
    fractional power would return NaN from its last step on.
    """
    # The lambda keeps JAX from reusing the trace of a schedule that has changed since.
    traced, output_shapes = jax.make_jaxpr(lambda step: schedule(step), return_shape=True)(step)
    equations = [_rewrite_power(eqn) if eqn.primitive is lax.pow_p else eqn for eqn in traced.eqns]
    outputs = eval_jaxpr(traced.jaxpr.replace(eqns=equations), traced.consts, step)
    return jax.tree.unflatten(jax.tree.structure(output_shapes), outputs)


def _rewrite_power(equation: JaxprEqn) -> JaxprEqn:
    """Returns an equation that calls `_compute_safe_power` instead of the `pow` in `equation`."""
    with jax.disable_jit(False):
        avals = [x.aval for x in equation.invars]
        traced = jax.make_jaxpr(lambda *xs: _compute_safe_power(*xs))(*avals)
    return traced.eqns[0].replace(invars=equation.invars, outvars=equation.outvars)


@jax.jit
def _compute_safe_power(base: Array, exponent: Array) -> Array:
    return lax.pow(jnp.where((base < 0) & (base > -RATE_TOLERANCE), 0, base), exponent)
