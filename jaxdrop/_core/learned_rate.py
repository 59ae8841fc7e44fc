"""Keeps a rate that is an `nnx.Param` valid, whatever value the optimizer stores in it."""

import functools
import math
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from jaxdrop._core.backward import is_forward_mode
from jaxdrop._core.rate import Rate

_MARGIN = 1e-4


def clamp_learned_rate(rate: Any, argument: str = "rate") -> Rate:
    """Returns an `nnx.Param`'s value clamped to [1e-4, 1 - 1e-4], and any other rate unchanged.

    If `argument` is "stddev", there is no upper bound.
    """
    nnx = sys.modules.get("flax.nnx")  # No Param can exist unless Flax has been imported.
    if nnx is None or not isinstance(rate, nnx.Param):
        return rate
    value, upper_bound = rate.get_value(), math.inf if argument == "stddev" else 1 - _MARGIN
    if np.shape(value) != ():
        return rate  # The caller raises the error for a rate that is not a scalar.
    if not isinstance(value, Tracer):
        return float(np.clip(float(value), _MARGIN, upper_bound))
    # In 16 bits, the upper bound would round to 1.
    value = value.astype(np.float64 if value.dtype == np.float64 else np.float32)
    return (_clamp if is_forward_mode() else _clamp_with_inward_gradient)(upper_bound, value)


def _clamp(upper_bound: float, value: Array) -> Array:
    # `where`, since `clip` would halve the gradient at either bound.
    return jnp.where(value < _MARGIN, _MARGIN, jnp.where(value > upper_bound, upper_bound, value))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _clamp_with_inward_gradient(upper_bound: float, value: Array) -> Array:
    """Out of range, passes only a gradient whose descent step moves `value` towards the range."""
    return _clamp(upper_bound, value)


def _clamp_forward(upper_bound: float, value: Array) -> tuple[Array, Array]:
    return _clamp_with_inward_gradient(upper_bound, value), value


def _clamp_backward(upper_bound: float, value: Array, cotangent: Array) -> tuple[Array]:
    is_outward = jnp.where(cotangent > 0, value < _MARGIN, value > upper_bound)
    return (jnp.where(is_outward, 0, cotangent),)


_clamp_with_inward_gradient.defvjp(_clamp_forward, _clamp_backward)
