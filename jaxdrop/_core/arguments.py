"""Validates keys, data and flags. `name` is the public function's name, for error messages."""

import math
import operator
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

Flag = bool | np.bool_ | Array

_LEGACY_KEY_SIZES = (1, 2, 4)


def describe_value(value: object) -> str:
    """Formats `value` for an error message: an array's dtype and shape, or else its repr."""
    if isinstance(value, Tracer) or (isinstance(value, Array | np.ndarray) and value.ndim):
        return f"an array of type {value.dtype}{list(value.shape)}"
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def check_key(name: str, key: Any) -> Array:
    """Returns `key` if it is one typed or legacy PRNG key."""
    if key is None:
        raise TypeError(
            f"{name}: key is None, but training needs one. "
            "Pass jax.random.key(seed), or deterministic=True to evaluate."
        )
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", ())
    if isinstance(key, Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        batch_shape = shape
    elif dtype == np.uint32 and shape and shape[-1] in _LEGACY_KEY_SIZES:
        batch_shape = shape[:-1]
    elif isinstance(key, int) or (dtype is not None and not shape and dtype.kind in "iu"):
        raise TypeError(
            f"{name}: key must be a PRNG key, got the seed {describe_value(key)}. "
            "Make a key from it with jax.random.key(seed)."
        )
    else:
        raise TypeError(
            f"{name}: key must be a PRNG key, got {describe_value(key)}. "
            "The key comes first and the data second: are they swapped?"
        )
    if batch_shape:
        raise ValueError(
            f"{name}: key must be one key, got a batch of shape {batch_shape}. "
            "One key covers the whole array; for a key each, use jax.vmap."
        )
    return key


def check_single_array(name: str, x: Any, argument: str = "x") -> Any:
    """Returns `x`, unless it is a named tuple or a sequence of arrays, which `asarray` stacks."""
    if isinstance(x, tuple | list) and (
        hasattr(x, "_fields") or any(getattr(leaf, "ndim", 0) for leaf in jax.tree.leaves(x))
    ):
        raise TypeError(
            f"{name}: {argument} must be one array, got a {type(x).__name__} of {len(x)} arrays. "
            "For a jaxdrop result, pass one field, such as .output. For several arrays, "
            "make one call for each, or combine them with jnp.stack."
        )
    return x


def check_array(name: str, x: Any, argument: str = "x") -> Array:
    """Returns `x` as a JAX array of numbers."""
    if not isinstance(x, Array):
        check_single_array(name, x, argument)
        try:
            x = jnp.asarray(x)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"{name}: {argument} must be an array, got {describe_value(x)}. Pass one array."
            ) from error
    if not isinstance(x.dtype, np.dtype):
        raise TypeError(
            f"{name}: {argument} must be the data, got a PRNG key. "
            "The key comes first and the data second: are they swapped?"
        )
    return x


def check_data(name: str, x: Any, argument: str = "x") -> Array:
    """Returns `x` as a floating or complex JAX array."""
    x = check_array(name, x, argument)
    if jnp.issubdtype(x.dtype, jnp.inexact):
        return x
    raise TypeError(
        f"{name}: {argument} must be floating or complex, got {x.dtype}. "
        f"Cast it first, as in {argument}.astype(jnp.float32)."
    )


def check_flag(name: str, flag: Flag, argument: str = "deterministic") -> bool | Array:
    """Returns `flag` as a Python bool or a traced scalar. Test the result with `is True`."""
    if isinstance(flag, bool):
        return flag
    is_number = isinstance(flag, int | np.generic | np.ndarray | Array)
    if not is_number or np.ndim(flag) or jnp.result_type(flag).kind not in "biu":
        raise TypeError(
            f"{name}: {argument} must be one boolean, got {describe_value(flag)}. "
            "Pass True or False."
        )
    return jnp.asarray(flag, bool) if isinstance(flag, Tracer) else bool(flag)


def check_static_flag(name: str, flag: Flag, argument: str) -> bool:
    """Returns `flag` as a Python bool, and raises if it is traced."""
    flag = check_flag(name, flag, argument)
    if not isinstance(flag, bool):
        raise TypeError(
            f"{name}: {argument} must be static, got a traced value. "
            "Pass True or False; under jax.jit, mark the argument static."
        )
    return flag


def check_choice(name: str, argument: str, value: object, choices: tuple[str | None, ...]) -> None:
    """Raises unless `value` is among `choices`."""
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(
            f"{name}: {argument} cannot be {describe_value(value)}. "
            f"Pass one of {', '.join(map(repr, choices))}."
        )


def check_integers(name: str, argument: str, values: Any) -> tuple[int, ...]:
    """Returns `values`, one static integer or a sequence of them, as a tuple."""
    try:
        return tuple(map(operator.index, to_tuple(values)))
    except TypeError as error:
        raise TypeError(
            f"{name}: {argument} must be static integers, got {describe_value(values)}. "
            "Pass Python ints; under jax.jit, mark the argument static."
        ) from error


def check_number(name: str, argument: str, value: Any, above: float = -math.inf) -> float:
    """Returns `value` as a float if it is static, finite and greater than `above`."""
    is_scalar = isinstance(value, np.generic | np.ndarray | Array) and value.shape == ()
    number: Any = value.item() if is_scalar and not isinstance(value, Tracer) else value
    is_real = type(number) is not bool and isinstance(number, int | float)
    if not (is_real and max(above, -sys.float_info.max) < number <= sys.float_info.max):  # pyright: ignore[reportOperatorIssue]
        bound = f" above {above:g}" if above > -math.inf else ""
        raise ValueError(
            f"{name}: {argument} cannot be {describe_value(value)}. Pass a static, "
            f"finite number{bound}."
        )
    return float(number)


def check_count(name: str, argument: str, value: Any, minimum: int) -> int:
    """Returns `value` as an int if it is a static integer of at least `minimum`."""
    counts = check_integers(name, argument, value)
    if len(counts) != 1 or counts[0] < minimum:
        raise ValueError(
            f"{name}: {argument} cannot be {describe_value(value)}. "
            f"Pass an integer of {minimum} or more."
        )
    return counts[0]


def to_tuple(values: Any) -> tuple[Any, ...]:
    """Returns a sequence as a tuple, and any other value, even a mapping, as a tuple of one."""
    is_sequence = isinstance(values, Iterable) and getattr(values, "ndim", 1) > 0
    return tuple(values) if is_sequence and not isinstance(values, Mapping) else (values,)
