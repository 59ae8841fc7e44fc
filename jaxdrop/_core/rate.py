"""Resolves a rate argument (a number, a tracer or a schedule) to a validated scalar."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike

from jaxdrop._core.arguments import describe_value
from jaxdrop._core.schedule import RATE_TOLERANCE, Schedule, evaluate_schedule, is_schedule

Rate = ArrayLike | Schedule
Step = ArrayLike | None


class Domain(NamedTuple):
    """The interval of valid rates: from 0 to `upper_bound`, inclusive only if `is_closed`."""

    argument: str
    upper_bound: float
    is_closed: bool
    hint: str

    def __str__(self) -> str:
        bracket = "]" if self.is_closed else ")"
        return f"{self.argument} must be in [0, {self.upper_bound:g}{bracket}"

    def contains(self, rate: Any, rounded: Any) -> Any:
        """Returns whether `rate` is valid. An open bound is compared with its float32 `rounded`."""
        bound = self.upper_bound
        is_below = rate <= bound + RATE_TOLERANCE if self.is_closed else rounded < bound
        return (rate >= -RATE_TOLERANCE) & is_below


RATE = Domain("rate", 1, True, "It is the fraction to drop: for 10%, pass 0.1.")
RATE_BELOW_1 = RATE._replace(is_closed=False)
STDDEV = Domain("stddev", math.inf, False, "Pass the noise's standard deviation.")

_VMAP_HINT = (
    "Pass one number. For one per example or feature, use jax.vmap over these numbers, the data "
    "and the keys of jax.random.split: with a single key, every slice gets the same draw."
)


def resolve_rate(
    name: str, rate: Rate, step: Step, disabled: bool | Array = False, domain: Domain = RATE
) -> float | Array:
    """Returns a valid rate as a float, or as a tracer that is NaN where it was out of range.

    Where `disabled` is true, the result is 0. If it is statically True, a schedule needs no `step`.
    """
    if is_schedule(rate):
        if disabled is True:
            return 0.0
        rate = get_scheduled_rate(name, rate, step)
    value = check_scalar(name, domain.argument, rate, _VMAP_HINT)
    if not isinstance(value, Tracer):
        value = _check_concrete_rate(name, domain, float(value))
        if isinstance(disabled, bool):
            return 0.0 if disabled else value
        return jnp.where(disabled, 0, value)
    if disabled is True:
        return 0.0
    value = value.astype(jnp.float64 if value.dtype == jnp.float64 else jnp.float32)
    return _check_traced_rate(domain, value if disabled is False else jnp.where(disabled, 0, value))


def get_scheduled_rate(name: str, schedule: Schedule, step: Step) -> Any:
    """Returns `schedule(step)`, without validating the result."""
    if step is None:
        raise ValueError(
            f"{name}: rate is the schedule {describe_value(schedule)}, but step is None. "
            "Pass the current training step as step=."
        )
    return evaluate_schedule(schedule, check_scalar(name, "step", step))


def check_scalar(name: str, argument: str, value: Any, hint: str = "Pass one number.") -> Any:
    """Returns `value` if it is one real number, concrete or traced."""
    if type(value) in (float, int):
        return value
    if getattr(value, "__jax_array__", None):  # An nnx.Variable: a learned rate, or a step.
        value = value.__jax_array__()
    if isinstance(value, Array | np.ndarray | np.generic) and value.shape == ():
        if jnp.issubdtype(value.dtype, jnp.floating) or jnp.issubdtype(value.dtype, jnp.integer):
            return value
    elif isinstance(value, float | int) and not isinstance(value, bool):
        return value
    raise TypeError(
        f"{name}: {argument} must be a real scalar, got {describe_value(value)}. {hint}"
    )


def is_zero(rate: float | Array) -> bool:
    """Returns whether the resolved `rate` is statically 0."""
    return isinstance(rate, float) and rate == 0


def _check_concrete_rate(name: str, domain: Domain, rate: float) -> float:
    if not domain.contains(rate, np.float32(rate)):
        raise ValueError(f"{name}: {domain}, got {rate:.7g}. {domain.hint}")
    return float(min(max(rate, 0), domain.upper_bound))


@functools.partial(jax.jit, static_argnums=0)
def _check_traced_rate(domain: Domain, rate: Array) -> Array:
    is_valid = domain.contains(rate, rate.astype(np.float32))
    # `jnp.clip` would halve the gradient at the bounds, so this uses `jnp.where`.
    rate = jnp.where(rate < 0, 0, rate)
    if domain.is_closed:
        rate = jnp.where(rate > domain.upper_bound, domain.upper_bound, rate)
    return jnp.where(is_valid, rate, jnp.nan)
