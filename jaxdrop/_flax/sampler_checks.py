"""Refuses a model whose samples would not be those of training with batch norm frozen."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.extend.core import Jaxpr

from jaxdrop._accelerate.draws import draws
from jaxdrop._accelerate.program import equations, needed_for, nested
from jaxdrop._core.rate import get_scheduled_rate
from jaxdrop._core.schedule import Schedule
from jaxdrop._flax.tracing import Trace, is_under_any_path

RUNNING_AVERAGE_FLAG = "use_running_average"

# What Flax's transforms apply to a variable that a loop or a call only passes through.
_IDENTITY_PRIMITIVES = ("transpose", "copy", "name", "sharding_constraint", "reshard", "pvary")


def check_trace(trace: Trace, state_paths: Sequence[str], frozen: Collection[str]) -> None:
    """Raises unless every dropout layer trains, something is drawn, and no state is updated.

    The program's inputs are the variables at `state_paths`, and its outputs are their new values.
    """
    check_modes(trace.layers.evaluating, frozen, "Build and call the model as you do in training")
    if not any(draws(trace.program)):
        raise _make_no_draws_error()
    updated = [
        path
        for index, path in enumerate(state_paths)
        if not is_under_any_path(path, frozen) and _is_updated(trace.program, index)
    ]
    if updated:
        raise ValueError(
            f"sampler: the call updates the state {updated}. If a normalization layer holds it, "
            f"give that layer a {RUNNING_AVERAGE_FLAG} attribute, which sampler sets to True. "
            f"If the output does not use the batch's statistics, pass frozen={updated}."
        )


def check_modes(evaluating: Mapping[str, str], frozen: Collection[str], remedy: str) -> None:
    """Raises if a layer is in evaluation, unless `frozen` names it."""
    paths = [path for path in evaluating if not is_under_any_path(path, frozen)]
    if paths:
        outermost = [
            path for path in paths if not is_under_any_path(path.rpartition("/")[0], paths)
        ]
        layer = "the model" if outermost[0] == "." else f"the layer {outermost[0]}"
        raise ValueError(
            f"sampler: {layer} has {evaluating[outermost[0]]}, so the uncertainty may be too low. "
            f"{remedy}; sampler freezes batch norm itself. If this is how the model trains, "
            f"pass frozen={[*frozen, *outermost]}."
        )


def _is_updated(program: Jaxpr, index: int) -> bool:
    """Returns whether output `index` may differ from input `index`."""
    old_value = program.invars[index]
    if program.outvars[index] is old_value:
        return False
    needed = needed_for(program, range(index, index + 1))
    if not any(operand is old_value for each in needed.eqns for operand in each.invars):
        return True
    # Equations with side effects, such as a debug print, remain whichever outputs are needed.
    return _count_computations(needed) > _count_computations(needed_for(program, range(0)))


def _count_computations(program: Jaxpr) -> int:
    return sum(
        equation.primitive.name not in _IDENTITY_PRIMITIVES and not any(nested(equation))
        for equation in equations(program)
    )


def evaluate_schedule(schedule: Schedule, steps: Any) -> Any:
    """Returns the rate at each stored step, which stacked layers have several of. NaN if unset."""

    def compute_rate(step: Array) -> Array:
        return jnp.where(step < 0, jnp.nan, get_scheduled_rate("sampler", schedule, step))

    with jax.ensure_compile_time_eval():
        if isinstance(steps, Tracer):
            return jax.vmap(compute_rate)(jnp.ravel(steps))
        return jnp.stack([compute_rate(step) for step in np.unique(steps)])


def guard_against_zero_rates(
    sample: Callable[[Array], Any], rates: Sequence[Any], trace_without: Callable[[], Trace]
) -> Callable[[Array], Any]:
    """Returns `sample`, changed to give NaN if traced rates turn out to disable all of its draws.

    Args:
        sample: A function of a key.
        rates: The current values of the rates that depend on the model's state.
        trace_without: Traces the model with those rates at a static 0.
    """
    traced = [rate for rate in rates if isinstance(rate, Tracer)]
    is_any_positive = any(np.any(np.asarray(r) != 0) for r in rates if not isinstance(r, Tracer))
    if not rates or is_any_positive or any(draws(trace_without().program)):
        return sample
    if not traced:
        raise _make_no_draws_error()
    is_valid = jnp.stack([jnp.any(rate != 0) for rate in traced]).any()

    def invalidate(x: Any) -> Any:
        is_floating = isinstance(x, Array) and jnp.issubdtype(x.dtype, jnp.inexact)
        return jnp.where(is_valid, x, jnp.nan) if is_floating else x

    return lambda key: jax.tree.map(invalidate, sample(key))


def _make_no_draws_error() -> ValueError:
    return ValueError(
        "sampler: the model draws no random numbers, so all samples would agree. Build and call "
        "it as you do in training, with a dropout rate above 0 at the current step."
    )
