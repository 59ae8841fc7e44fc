"""The running mean and variance of samples that come in chunks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Moments = list[tuple[Array, ...]]  # The state of `_add_chunk`, for each leaf of a sample.


def initialize_moments(samples: list[Array]) -> Moments:
    """Returns the zero state for `samples`, of which only the shapes and dtypes are used."""
    zeros = (jnp.zeros_like(x[0]) for x in samples)
    return [(x, x, x.real) for x in zeros]


@functools.partial(jax.jit, static_argnums=0)
def accumulate_moments(
    count: int, start: Array, samples: list[Array], state: Moments | None
) -> Moments:
    """Adds the chunk that begins at index `start` to `state`, ignoring samples beyond `count`."""
    pairs = zip(samples, initialize_moments(samples) if state is None else state, strict=True)
    return [_add_chunk(count, start, x, leaf_state) for x, leaf_state in pairs]


@functools.partial(jax.jit, static_argnums=0)
def finalize_moments(count: int, state: Moments) -> tuple[list[Array], list[Array]]:
    """Returns the mean and the variance of each leaf."""
    return [shift + mean for shift, mean, _ in state], [squares / count for *_, squares in state]


def _add_chunk(
    count: int, start: Array, chunk: Array, state: tuple[Array, ...]
) -> tuple[Array, ...]:
    """Adds `chunk` to `state`: (shift, mean minus shift, sum of squared deviations).

    This is the pairwise update of Chan, Golub and LeVeque. The shift is the first sample, which
    prevents cancellation when the samples have a large common offset.
    """
    shift, mean, squares = state
    size = len(chunk)
    valid_count = jnp.minimum(size, count - start) if count % size else jnp.asarray(size, np.int32)

    def mask_padding(terms: Array) -> Array:
        index = lax.iota(np.int32, size).reshape(-1, *(1,) * shift.ndim)
        return jnp.where(index < valid_count, terms, 0) if count % size else terms

    shift = jnp.where((start == 0) & jnp.isfinite(chunk[0]), chunk[0], shift)
    shifted = mask_padding(chunk - shift[None])
    chunk_mean = shifted.sum(0) / valid_count.astype(mean.dtype)
    chunk_squares = mask_padding(jnp.abs(shifted - chunk_mean[None]) ** 2).sum(0)
    old_count, new_count = start.astype(squares.dtype), valid_count.astype(squares.dtype)
    delta, weight = chunk_mean - mean, new_count / (old_count + new_count)
    squares += chunk_squares + jnp.abs(delta) ** 2 * old_count * weight
    weight = weight.astype(mean.dtype)
    return shift, mean * (1 - weight) + chunk_mean * weight, squares
