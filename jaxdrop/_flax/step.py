"""The step that a scheduled linen or nnx layer stores."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike

from jaxdrop._core.arguments import describe_value
from jaxdrop._core.rate import Rate, Step, check_scalar, get_scheduled_rate
from jaxdrop._core.schedule import is_schedule


def make_unset_step() -> Array:
    """Returns a step variable's first value. Checkpoints hold it: an int32, negative if unset."""
    return jnp.array(-1, jnp.int32)


def fill_steps(steps: Any, step: ArrayLike) -> Any:
    """Returns a tree like `steps` that holds `step` everywhere, each leaf in its own buffer."""
    value = check_scalar("set_step", "step", step)
    is_integer = isinstance(value, int) or jnp.issubdtype(jnp.result_type(value), jnp.integer)
    if not is_integer or not (isinstance(value, Tracer) or 0 <= int(value) < 2**31):
        raise ValueError(
            f"set_step: step must be an integer in [0, 2^31), got {describe_value(value)}. "
            "Pass the number of training steps taken so far."
        )
    return _fill_leaves(steps, value)


@jax.jit
def _fill_leaves(steps: Any, step: Array) -> Any:
    # `old * 0` keeps each leaf's shape and sharding, so that the train step is not recompiled.
    return jax.tree.map(lambda old: old * 0 + jnp.asarray(step, old.dtype), steps)


def resolve_layer_rate(
    name: str, rate: Rate, step: Step, get_stored_step: Callable[[], Any], remedy: str
) -> Rate:
    """Returns a number as it is, and a schedule's value at `step` or else at the stored step.

    `get_stored_step` gives None where the layer has no step; `remedy` says how to set one. A traced
    step that was never set gives NaN.
    """
    if not is_schedule(rate):
        return rate
    if step is not None:
        return get_scheduled_rate(name, rate, step)
    stored_step = get_stored_step()
    if isinstance(stored_step, Tracer):
        return jnp.where(
            stored_step < 0, jnp.nan, get_scheduled_rate(name, rate, jnp.maximum(stored_step, 0))
        )
    if stored_step is None or int(check_scalar(name, "step", stored_step)) < 0:
        raise ValueError(f"{name}: rate is a schedule, but its step is not set. {remedy}")
    return get_scheduled_rate(name, rate, stored_step)
