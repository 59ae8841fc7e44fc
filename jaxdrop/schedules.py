"""Schedules that optax lacks. Each is a function of the step, which may be traced.

They can be pickled and hashed, and are equal when their arguments are equal.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, Literal, cast

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from jaxdrop._core.arguments import check_choice, check_count, describe_value
from jaxdrop._core.learned_rate import clamp_learned_rate
from jaxdrop._core.rate import Rate, resolve_rate
from jaxdrop._core.schedule import (
    BuiltinSchedule,
    Schedule,
    evaluate_schedule,
    is_schedule,
    widen_step,
)

__all__ = ["by_depth", "by_epoch", "curriculum", "early", "late"]


def curriculum(rate: float, steps: int) -> Schedule:
    """Rises from 0 towards `rate`: `rate * (1 - exp(-10 * step / steps))`.

    Morerio et al., "Curriculum Dropout", 2017. `steps` is the length of training.

    >>> [round(float(curriculum(0.5, 1000)(step)), 2) for step in (0, 100, 1000)]
    [0.0, 0.32, 0.5]
    """
    name = "curriculum"
    return _Curriculum(resolve_rate(name, rate, None), check_count(name, "steps", steps, 1))


def early(rate: float, steps: int, *, decay: Literal["linear", "none"] = "linear") -> Schedule:
    """Drops only in the first `steps`, against underfitting.

    Liu et al., "Dropout Reduces Underfitting", 2023. `decay` is "linear" to fall from `rate` to
    0 over those steps, or "none" to keep it constant.

    >>> [float(early(0.5, 100)(step)) for step in (0, 50, 100)]
    [0.5, 0.25, 0.0]
    """
    check_choice("early", "decay", decay, ("linear", "none"))
    return _Early(resolve_rate("early", rate, None), check_count("early", "steps", steps, 1), decay)


def late(rate: float, start: int) -> Schedule:
    """Drops only from step `start` on, against overfitting. From the same paper as `early`.

    >>> [float(late(0.5, 100)(step)) for step in (99, 100)]
    [0.0, 0.5]
    """
    return _Late(resolve_rate("late", rate, None), check_count("late", "start", start, 0))


def by_depth(rate: Any, num_layers: int) -> Callable[[int | Array], Rate]:
    """Returns a function from a layer's index to its rate: 0 for the first, `rate` for the last.

    The index may be traced, as in a scan over layers. If `rate` is a schedule, so is each layer's.
    An `nnx.Param` is read at once, so to learn one, call `by_depth` in the model's `__call__`.

    >>> [by_depth(0.5, 3)(layer) for layer in range(3)]
    [0.0, 0.25, 0.5]
    """
    num_layers = check_count("by_depth", "num_layers", num_layers, 1)
    rate = clamp_learned_rate(rate)
    return _ByDepth(rate if is_schedule(rate) else resolve_rate("by_depth", rate, None), num_layers)


def by_epoch(rates: Schedule | Sequence[float], steps_per_epoch: int) -> Schedule:
    """Keeps the rate constant within each epoch.

    `rates` is a schedule over epochs, or a sequence with a rate for each epoch. After the end of
    the sequence, its last rate applies.

    >>> [float(by_epoch([0.5, 0.25], 10)(step)) for step in (9, 10, 999)]
    [0.5, 0.25, 0.25]
    """
    length = check_count("by_epoch", "steps_per_epoch", steps_per_epoch, 1)
    if is_schedule(rates):
        return _ByEpoch(rates, length)
    if isinstance(rates, Mapping | Set):
        raise TypeError(
            f"by_epoch: rates cannot be the {type(rates).__name__} {describe_value(rates)}. "
            "Pass a list "
            "with a rate for each epoch, or a schedule such as dl4j.MapSchedule({epoch: rate})."
        )
    table = tuple(resolve_rate("by_epoch", rate, None) for rate in cast(Sequence[float], rates))
    if not table:
        raise ValueError("by_epoch: rates is empty. Pass a rate for each epoch, or a schedule.")
    return _ByEpoch(table, length)


@dataclasses.dataclass(frozen=True)
class _Curriculum(BuiltinSchedule):
    rate: float | Array
    steps: int

    def __call__(self, step: Any) -> Array:
        return -self.rate * jnp.expm1(_to_float32(step) * (-10 / self.steps))


@dataclasses.dataclass(frozen=True)
class _Early(BuiltinSchedule):
    rate: float | Array
    steps: int
    decay: str

    def __call__(self, step: Any) -> Array:
        slope = 1 / self.steps if self.decay == "linear" else 0
        rate = self.rate * (1 - _to_float32(step) * slope)
        return jnp.where(_floor_divide(step, self.steps) < 1, rate, 0)


@dataclasses.dataclass(frozen=True)
class _Late(BuiltinSchedule):
    rate: float | Array
    start: int

    def __call__(self, step: Any) -> Array:
        is_before = _floor_divide(step, self.start) < 1 if self.start else _to_float32(step) < 0
        return jnp.where(is_before, 0, self.rate)


@dataclasses.dataclass(frozen=True)
class _ByEpoch(BuiltinSchedule):
    rates: Schedule | tuple[float | Array, ...]
    steps_per_epoch: int

    def __call__(self, step: Any) -> Any:
        epoch = _floor_divide(step, self.steps_per_epoch)
        if is_schedule(self.rates):
            return evaluate_schedule(self.rates, epoch)
        table = jnp.array(self.rates)
        return table[jnp.clip(_to_float32(epoch), 0, len(table) - 1).astype(int)]


@dataclasses.dataclass(frozen=True)
class _ByDepth:
    rate: Any
    num_layers: int

    def __call__(self, layer: Any) -> Rate:
        last_index = self.num_layers - 1
        if isinstance(layer, Tracer) or np.ndim(layer):
            index = _to_float32(layer)
            is_valid = (index >= 0) & (index <= last_index)
            factor = jnp.where(is_valid, index / max(last_index, 1), jnp.nan)
        elif 0 <= float(layer) <= last_index:
            factor = float(layer) / max(last_index, 1)
        else:
            raise ValueError(f"by_depth: there is no layer {layer}. Pass 0 to {last_index}.")
        return _Scaled(self.rate, factor) if is_schedule(self.rate) else factor * self.rate


@dataclasses.dataclass(frozen=True)
class _Scaled(BuiltinSchedule):
    schedule: Schedule
    factor: float | Array

    def __call__(self, step: Any) -> Any:
        return self.factor * evaluate_schedule(self.schedule, step)


def _to_array(step: Any) -> Any:
    """Returns a step as an array. Python and NumPy values stay in NumPy, which keeps 64 bits."""
    is_numpy = isinstance(step, int | float | np.generic | np.ndarray)
    return widen_step(np.asarray(step) if is_numpy else jnp.asarray(step))


def _to_float32(step: Any) -> Array:
    return jnp.asarray(_to_array(step).astype(np.float32))


def _floor_divide(step: Any, divisor: int) -> Any:
    """Returns `step // divisor`, also for a divisor that overflows the dtype of `step`."""
    if isinstance(step, int):
        return step // divisor
    step = _to_array(step)
    if step.dtype.kind in "iu" and divisor > np.iinfo(step.dtype).max:
        return step * 0
    return step // step.dtype.type(divisor)
