"""The dropout mask on attention weights, at one multiply-add for each weight.

Weight (i, j) has the bits `row_factor[i] * column[j] + row_offset[i]` (mod 2^32), from three random
vectors that the generator fills for each example and head. The factor is odd, so the bits are
exactly uniform and independent along every row and along every column.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdrop._attention.problem import Dropout
from jaxdrop._core.arguments import check_key
from jaxdrop._core.axes import check_shape
from jaxdrop._core.generator import Grid, derive_seed_words, derive_substream, generate_bits
from jaxdrop._core.noise import compute_keep_mask
from jaxdrop._core.rate import Rate, Step, is_zero, resolve_rate


def draw_dropout(key: Array, grid: Grid, rate: Array) -> Dropout:
    """Returns the random row and column vectors that define a dropout mask on `grid`."""
    *batch, q_len, kv_len = grid.shape
    rows, columns = grid.with_shape((*batch, q_len, 1)), grid.with_shape((*batch, 1, kv_len))
    seed = derive_seed_words(key)
    draws = (
        generate_bits(derive_substream(seed, i), x) for i, x in enumerate((rows, rows, columns))
    )
    # Multiplication propagates low bits upwards, so the low bits must be well mixed too.
    row_factor, row_offset, column = (bits ^ (bits >> 16) for bits in draws)
    return Dropout(rate, row_factor | 1, row_offset, column)


def compute_dropout_mask(dropout: Dropout) -> Array:
    """Returns the keep mask, or one tile of it if the vectors in `dropout` are slices."""
    return compute_keep_mask(dropout.row_factor * dropout.column + dropout.row_offset, dropout.rate)


def attention_keep_mask(
    key: Array, shape: Sequence[int], rate: Rate, *, step: Step = None
) -> Array:
    """Returns the mask that every implementation of `attention` uses: True where kept.

    Args:
        key: One PRNG key, which the call consumes.
        shape: (B, H, T, S), with size 1 on the axes in `broadcast_dims`. B may be left out.
        rate: The probability of False. An invalid traced rate keeps nothing.
        step: Where to read a schedule.

    >>> import jax, jaxdrop
    >>> mask = jaxdrop.attention_keep_mask(jax.random.key(0), (2, 4, 32, 32), 0.2)
    >>> mask.shape, round(float(mask.mean()), 1)
    ((2, 4, 32, 32), 0.8)
    """
    name = "attention_keep_mask"
    key, shape = check_key(name, key), check_shape(name, shape)
    if len(shape) not in (3, 4):
        raise ValueError(f"{name}: shape cannot be {shape}. Pass (B, H, T, S) or (H, T, S).")
    resolved = resolve_rate(name, rate, step)
    return jnp.ones(shape, bool) if is_zero(resolved) else _generate_keep_mask(shape, key, resolved)


@functools.partial(jax.jit, static_argnums=0)
def _generate_keep_mask(shape: tuple[int, ...], key: Array, rate: Array | float) -> Array:
    return compute_dropout_mask(draw_dropout(key, Grid(shape), jnp.asarray(rate, np.float32)))
