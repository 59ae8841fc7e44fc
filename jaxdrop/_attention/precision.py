"""The matmul precision of attention, resolved once in the caller's context."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdrop._attention.problem import Precision
from jaxdrop._core.arguments import describe_value

_PRESET = lax.DotAlgorithmPreset
_NATIVE_PRESETS = {
    "float16": _PRESET.F16_F16_F32,
    "bfloat16": _PRESET.BF16_BF16_F32,
    "float32": _PRESET.F32_F32_F32,
}


def check_precision(name: str, precision: Any) -> Precision:
    """Returns `precision` in canonical form. None means `jax.default_matmul_precision`."""
    hashable = tuple(precision) if isinstance(precision, list) else precision
    try:
        return _canonicalize(jax.default_matmul_precision.value if hashable is None else hashable)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name}: precision cannot be {describe_value(precision)}. "
            "Pass one that jnp.einsum takes, such as 'highest'."
        ) from error


@functools.cache
def _canonicalize(precision: Any) -> Precision:
    x = jax.ShapeDtypeStruct((1, 1), np.float32)
    dot = functools.partial(lax.dot, precision="default" if precision is None else precision)
    result = jax.make_jaxpr(dot)(x, x).eqns[-1].params["precision"]
    if result is None or result is _PRESET.DEFAULT:
        return lax.Precision.DEFAULT, lax.Precision.DEFAULT
    # The backward pass swaps the matmul operands, so both get the higher of two precisions.
    return (max(result, key=lambda x: x.value),) * 2 if isinstance(result, tuple) else result  # pyright: ignore[reportReturnType]


def is_native(precision: Precision, dtype: Any) -> bool:
    """Returns whether exact products in `dtype`, accumulated in float32, satisfy `precision`."""
    return isinstance(precision, tuple) or precision is _NATIVE_PRESETS.get(jnp.dtype(dtype).name)
