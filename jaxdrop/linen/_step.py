"""The step variable of a scheduled linen layer."""

from collections.abc import Mapping
from typing import Any, TypeVar

import flax.core
from flax import linen as nn
from jax.typing import ArrayLike

from jaxdrop._core.arguments import describe_value
from jaxdrop._core.rate import Rate, Step
from jaxdrop._core.schedule import is_schedule
from jaxdrop._flax.step import fill_steps, make_unset_step, resolve_layer_rate

STEP_COLLECTION = "dropout_step"
"""The variable collection that holds the step at which scheduled rates are read."""

_REMEDY = (
    "Pass step= on the call, or apply the model to jaxdrop.linen.set_step(variables, step), "
    f"where variables holds the {STEP_COLLECTION!r} collection that init returned. "
    "A lifted transform must carry that collection too, as in "
    f"nn.scan(..., variable_axes={{'params': 0, {STEP_COLLECTION!r}: 0}}) or "
    f"nn.RNN(..., variable_broadcast=('params', {STEP_COLLECTION!r}))."
)

Variables = TypeVar("Variables", bound=Mapping[str, Any])


def set_step(variables: Variables, step: ArrayLike) -> Variables:
    """Returns `variables` with the step of every scheduled layer set. It may be traced.

    Variables of a model with no scheduled layer come back unchanged.

    >>> import jax, jax.numpy as jnp, jaxdrop, optax
    >>> layer = jaxdrop.linen.Dropout(optax.linear_schedule(0.0, 0.5, 100), deterministic=False)
    >>> key, x = jax.random.key(0), jnp.ones(100)
    >>> variables = jaxdrop.linen.set_step(layer.init(key, x), 100)
    >>> jnp.unique(layer.apply(variables, x, rngs={"dropout": key})).tolist()
    [0.0, 2.0]
    """
    if not isinstance(variables, Mapping):
        raise TypeError(
            "set_step: variables must be a mapping of collections, "
            f"got {describe_value(variables)}. "
            "Pass what model.init returned; for an nnx model, use jaxdrop.nnx.set_step."
        )
    steps = fill_steps(variables.get(STEP_COLLECTION), step)
    updated: Any = variables
    return updated if steps is None else flax.core.copy(updated, {STEP_COLLECTION: steps})  # pyright: ignore[reportReturnType]


def declare_step(module: nn.Module, *rates: Rate) -> None:
    """Gives a module with a scheduled rate its step variable, during `init`."""
    is_new = any(map(is_schedule, rates)) and not module.has_variable(STEP_COLLECTION, "step")
    if is_new and module.is_initializing() and module.is_mutable_collection(STEP_COLLECTION):
        module.put_variable(STEP_COLLECTION, "step", make_unset_step())


def get_current_rate(module: nn.Module, rate: Rate, step: Step = None) -> Rate:
    """Returns the rate for this call. `init` only needs shapes, and reads a schedule at 0."""

    def get_stored_step() -> Step:
        stored = module.get_variable(STEP_COLLECTION, "step")
        return 0 if stored is not None and module.is_initializing() else stored

    return resolve_layer_rate(type(module).__name__, rate, step, get_stored_step, _REMEDY)
