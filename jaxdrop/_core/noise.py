"""Converts random bits to masks and noise, and applies them to data."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxdrop._core.backward import is_forward_mode
from jaxdrop._core.generator import Grid, generate_bits

# Polynomial coefficients, highest power first: log2(1 + m) / m on [0, 1], and z / w as a rational
# function, where w = -log2 P(|Z| > z) for a standard normal Z. The error in z is under 1e-5.
_LOG2_COEFFICIENTS = (
    0.02001665,
    -0.0946268097,
    0.213943212,
    -0.338377198,
    0.477496364,
    -0.721144092,
    1.44269298,
)
_NUMERATOR_COEFFICIENTS = (1.94664859e-05, 0.00572244089, 0.150270026, 0.776771074, 0.868729173)
_DENOMINATOR_COEFFICIENTS = (0.0004317288, 0.0322270582, 0.397637606, 1.24062903, 1.0)
_SIGNALING_NAN_BITS = np.uint32(0x7F9E3779)  # A signalling NaN, which no arithmetic returns.
_MIN_ARRAY_SIZE, _MIN_ROW_LENGTH = 2**19, 32  # In elements: where masked loads are slow.


def rate_to_threshold(rate: Array) -> Array:
    """Returns the uint32 below which a fraction `rate` of all draws lie, for a rate under 1."""
    return (rate.astype(np.float32) * 2.0**32).astype(np.uint32)


def compute_keep_mask(bits: Array, rate: Array) -> Array:
    """Returns True where `bits` is at least the threshold for `rate`, rounded to float32."""
    return (bits >= rate_to_threshold(rate)) & (rate.astype(np.float32) < 1)


def draw_keep_mask(seed: Array, grid: Grid, rate: Array) -> Array:
    """Returns a mask that is False with probability `rate`."""
    return compute_keep_mask(generate_bits(seed, grid), rate)


def bits_to_normal(bits: Array) -> Array:
    """Maps uniform uint32 `bits` to float32 standard normals by the inverse CDF, up to +-6.3.

    This takes about half the operations of `erf_inv`. The logarithm comes from the float's own
    exponent and mantissa, and one ratio of polynomials covers the centre and the tails.
    """
    signed = _bits_to_signed_uniform(bits)
    float_bits = lax.bitcast_convert_type(jnp.abs(signed), np.int32)
    exponent = ((float_bits >> 23) - (127 + 31)).astype(np.float32)
    mantissa = lax.bitcast_convert_type((float_bits & 0x7FFFFF) | 0x3F800000, np.float32) - 1
    w = -exponent - mantissa * _evaluate_polynomial(_LOG2_COEFFICIENTS, mantissa)
    numerator = jnp.where(signed < 0, -w, w) * _evaluate_polynomial(_NUMERATOR_COEFFICIENTS, w)
    return numerator / _evaluate_polynomial(_DENOMINATOR_COEFFICIENTS, w)


def bits_to_odds(bits: Array) -> Array:
    """Returns float32 `u / (1 - u)` for uniform `u`, with equal precision in both tails."""
    signed = _bits_to_signed_uniform(bits)
    upper_bound = jnp.where(signed > 0, np.float32(2**32), np.float32(0))
    return (upper_bound - signed) / (2.0**32 - upper_bound + signed)


def _bits_to_signed_uniform(bits: Array) -> Array:
    """Returns nonzero uniforms on [-2^31, 2^31], with the tails near 0, where floats are dense."""
    return lax.bitcast_convert_type(bits, np.int32).astype(np.float32) + 0.5


def _evaluate_polynomial(coefficients: tuple[float, ...], x: Array) -> Any:
    return functools.reduce(lambda total, c: total * x + c, coefficients)  # pyright: ignore[reportArgumentType]


def get_working_dtype(dtype: DTypeLike) -> type[np.float32] | type[np.float64]:
    """Returns the real dtype in which data of `dtype` is scaled: float32 or float64."""
    return np.float64 if dtype in (np.float64, np.complex128) else np.float32


def compute_keep_scale(rate: Array) -> Array:
    """Returns `1 / (1 - rate)`, or 0 at rate 1, where every element is dropped."""
    return jnp.where(rate == 1, 0, 1 / jnp.where(rate == 1, 1, 1 - rate))


def mask_and_scale(x: Array, mask: Array, scale: Array) -> Array:
    """Returns `x * scale`, rounded once, where `mask` is True, and exactly 0 elsewhere.

    A NaN `scale`, which encodes an invalid traced rate, makes every element NaN.
    """
    return apply_affine(lambda x: jnp.where(mask, x * scale, 0 * scale), x)


def prevent_masked_load(x: Array, mask: Array) -> Array:
    """Returns `mask` with a data dependence on `x`, so that every element of `x` is loaded.

    With AVX-512, LLVM otherwise emits masked loads, which are half as fast on AMD CPUs unless the
    rows are short or the array fits in the cache. The result has the shape of `x`, so use it only
    where the backward pass does not save the mask.
    """
    is_large = x.size >= _MIN_ARRAY_SIZE and mask.shape[-1] >= _MIN_ROW_LENGTH
    if x.dtype != np.float32 or not is_large or is_forward_mode():
        return mask
    return mask & (lax.bitcast_convert_type(x * 0.5, np.uint32) != _SIGNALING_NAN_BITS)


def apply_affine(linear: Callable[..., Array], *data: Array, offset: Array | None = None) -> Array:
    """Returns `linear(*data) + offset`, computed in the working dtype and rounded once.

    Real and imaginary parts are mapped separately, since a complex product turns inf into NaN.
    """
    dtype = data[0].dtype
    if jnp.issubdtype(dtype, jnp.complexfloating):
        real = apply_affine(linear, *(x.real for x in data), offset=offset)
        return lax.complex(real, apply_affine(linear, *(x.imag for x in data)))
    result = linear(*(x.astype(get_working_dtype(dtype)) for x in data))
    return (result if offset is None else result + offset).astype(dtype)
