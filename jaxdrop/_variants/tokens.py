"""Token dropout, which shortens a sequence."""

import functools
import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jax.export import is_symbolic_dim
from jax.typing import ArrayLike

from jaxdrop._core.arguments import Flag, check_array, check_count, check_flag, check_key
from jaxdrop._core.axes import check_axis, check_key_varies, make_grid_like, shard_like
from jaxdrop._core.generator import Grid, derive_seed_words, generate_bits
from jaxdrop._core.rate import Rate, Step, resolve_rate
from jaxdrop._core.results import Selected
from jaxdrop._core.schedule import RATE_TOLERANCE
from jaxdrop._variants.base import VariantSpec

_NAME = "token_dropout"


class TokenDropoutSpec(VariantSpec):
    """The specification of token dropout, which changes the shape and so is not a `Variant`."""


def token_dropout(
    key: Array | None,
    x: ArrayLike,
    rate: Rate,
    *,
    axis: int = 1,
    num_prefix: int = 0,
    deterministic: Flag = False,
    step: Step = None,
) -> Selected:
    """Keeps a random subset of each example's tokens, in order and unscaled.

    Of the `L` tokens after the prefix, exactly `max(1, floor((1 - rate) L))` are kept. That sets
    the output's shape, so the rate, the step and the flag must be static. A rate within 1e-6
    of a fraction with a denominator up to `L` is read as the nearest such fraction.
    Liu et al., "PatchDropout: Economizing Vision Transformers Using Patch Dropout", 2022.

    Args:
        key, rate, deterministic, step: As for `dropout`.
        x: An array of any dtype, so token ids too.
        axis: The token axis. Each index of the axes before it gets a subset of its own.
        num_prefix: How many leading tokens, such as a class token, are always kept.

    Returns:
        `(output, indices)`. The int32 indices have the shape `output.shape[: axis + 1]`.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> x = jnp.ones((2, 197, 8))
    >>> output, indices = jaxdrop.token_dropout(jax.random.key(0), x, 0.5, num_prefix=1)
    >>> output.shape, indices[:, 0].tolist()
    ((2, 99, 8), [0, 0])
    """
    if key is not None:
        check_key(_NAME, key)
    x = check_array(_NAME, x)
    axis = check_axis(_NAME, "axis", axis, x.shape)
    prefix = check_count(_NAME, "num_prefix", num_prefix, 0)
    token_count = x.shape[axis] - prefix
    if not is_symbolic_dim(x.shape[axis]) and token_count < 0:
        raise ValueError(
            f"{_NAME}: num_prefix={prefix} exceeds axis {axis} of shape {x.shape}. "
            f"Pass at most {x.shape[axis]}."
        )
    resolved = resolve_rate(
        _NAME, rate, step, check_flag(_NAME, deterministic), TokenDropoutSpec.domain
    )
    if isinstance(resolved, Tracer):
        raise TypeError(
            f"{_NAME}: rate, step and deterministic set the output's shape, but one is traced. "
            "Pass Python values; under jax.jit, mark them static."
        )
    count = token_count if resolved == 0 else _compute_keep_count(token_count, float(resolved))
    if count >= token_count:
        return Selected(x, _make_sharded_indices(axis, x))
    return _sample_tokens(axis, prefix, count, check_key(_NAME, key), x)


def _compute_keep_count(token_count: int, rate: float) -> int:
    """Returns `max(1, floor((1 - rate) * token_count))`, reading a rounded 3/10 as exactly 3/10."""
    count = round((1 - rate) * token_count)
    if 0 < token_count <= 2**20 and rate == float(np.float32(1 - count / token_count)):
        return max(1, count)  # Another fraction may be nearer to a rate that float32 has rounded.
    nearest = Fraction(rate).limit_denominator(max(token_count, 1))
    exact_rate = nearest if abs(nearest - rate) <= RATE_TOLERANCE else Fraction(rate)
    return max(1, math.floor((1 - exact_rate) * token_count))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _sample_tokens(axis: int, prefix: int, count: int, key: Array, x: Array) -> Selected:
    check_key_varies(_NAME, key, x)
    sharding = jax.typeof(x).sharding
    if sharding.spec[axis] is not None:  # The gather may move a token to any index.
        spec = [None if i == axis else mesh_axes for i, mesh_axes in enumerate(sharding.spec)]
        x = jax.sharding.reshard(x, sharding.update(spec=jax.P(*spec)))
    token_indices = _make_indices(axis, x)
    bits = generate_bits(derive_seed_words(key), _get_token_grid(axis, x))
    # The sort is stable, so that the prefix, at 0, comes before any draw of 0.
    sort_keys = jnp.where(token_indices < prefix, 0, bits)
    _, order = lax.sort((sort_keys, token_indices), axis, num_keys=1)
    indices = lax.sort(lax.slice_in_dim(order, 0, prefix + count, axis=axis), axis)
    expanded = jnp.expand_dims(indices, range(axis + 1, x.ndim))
    return Selected(jnp.take_along_axis(x, expanded, axis, mode="promise_in_bounds"), indices)


@functools.partial(jax.jit, static_argnums=0, keep_unused=True)
def _make_sharded_indices(axis: int, x: Array) -> Array:
    return shard_like(x, _make_indices(axis, x))


def _make_indices(axis: int, x: Array) -> Array:
    grid = _get_token_grid(axis, x)
    return lax.broadcasted_iota(np.int32, grid.shape, axis, out_sharding=grid.sharding)


def _get_token_grid(axis: int, x: Array) -> Grid:
    return make_grid_like(x, x.shape[: axis + 1])
