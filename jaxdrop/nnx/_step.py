"""How an nnx layer stores its rates, and the step variable of a scheduled one."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jaxdrop._core.learned_rate import clamp_learned_rate
from jaxdrop._core.rate import Rate, Step
from jaxdrop._core.schedule import BuiltinSchedule, is_schedule
from jaxdrop._flax.step import fill_steps, make_unset_step, resolve_layer_rate
from jaxdrop._flax.tracing import RATE_ATTRIBUTES

_REMEDY = (
    "Pass step= on the call, or make the schedule the layer's own rate and call "
    "jaxdrop.nnx.set_step(model, step) before each training step."
)


class DropoutStep(nnx.Variable):
    """The step at which a layer reads its schedule. Use the class as a filter."""


def set_step(model: Any, step: ArrayLike) -> None:
    """Sets the step of every scheduled layer in `model`, in place. It may be traced.

    A model with no scheduled layer is not modified.

    >>> import jax.numpy as jnp, jaxdrop, optax
    >>> from flax import nnx
    >>> layer = jaxdrop.nnx.Dropout(optax.linear_schedule(0.0, 0.5, 100), rngs=nnx.Rngs(0))
    >>> jaxdrop.nnx.set_step(layer, 100)
    >>> jnp.unique(layer(jnp.ones(100))).tolist()
    [0.0, 2.0]
    """
    variables = [node for _, node in nnx.iter_graph(model) if isinstance(node, DropoutStep)]
    steps = fill_steps([variable.get_value() for variable in variables], step)
    for variable, value in zip(variables, steps, strict=True):
        variable.set_value(value)


class RateHolder(nnx.Module):
    """A module whose rates may be assigned at any time, in its constructor or later."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in RATE_ATTRIBUTES and isinstance(value, Array | np.ndarray | nnx.Variable):
            value = nnx.data(value)  # By default, nnx would store a tracer as a static attribute.
        elif name in RATE_ATTRIBUTES and is_schedule(value):
            value = _annotate_attribute(value)
            if not isinstance(vars(self).get("step"), DropoutStep):
                # Layers that `nnx.vmap` has stacked have a stream and a step for each layer.
                stream = vars(self).get("rngs")
                shape = () if stream is None else stream.count.shape
                self.step = DropoutStep(jnp.broadcast_to(make_unset_step(), shape))
        super().__setattr__(name, value)


class _ScheduleNode(nnx.Pytree, BuiltinSchedule):
    """A jaxdrop schedule whose arrays are state, so that `nnx.vmap` and `nnx.scan` map them."""

    def __init__(self, schedule: BuiltinSchedule) -> None:
        self.schedule_type: Any = type(schedule)
        self.field_names = tuple(vars(schedule))
        for name, value in vars(schedule).items():
            setattr(self, name, _annotate_attribute(value))

    def __call__(self, step: Any) -> Any:
        return self.schedule_type(**{name: getattr(self, name) for name in self.field_names})(step)


def _annotate_attribute(value: Any) -> Any:
    """Marks a schedule or one of its fields as data if it contains arrays, and else as static."""
    if nnx.is_data(value):
        return nnx.data(value)
    if not _contains_array(value):
        return nnx.static(value)
    return nnx.data(_ScheduleNode(value) if isinstance(value, BuiltinSchedule) else value)


def _contains_array(value: Any) -> bool:
    if isinstance(value, BuiltinSchedule):
        return any(map(_contains_array, vars(value).values()))
    return any(isinstance(leaf, Array) for leaf in jax.tree.leaves(value))


def get_current_rate(module: nnx.Module, rate: Rate, step: Step = None) -> Rate:
    """Returns the rate for this call."""

    def get_stored_step() -> Step:
        stored = getattr(module, "step", None)
        return stored.get_value() if isinstance(stored, DropoutStep) else None

    return resolve_layer_rate(
        type(module).__name__, clamp_learned_rate(rate), step, get_stored_step, _REMEDY
    )
