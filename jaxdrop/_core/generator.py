"""A counter-based generator: 32 bits per element, hashed from a key and the linear index.

It uses only elementwise uint32 arithmetic, so XLA fuses it into its consumers, and the bits are the
same on every device and mesh. Changing any constant here changes the released masks.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding

# 2^32 divided by the golden ratio, made odd: it maps consecutive indices to distant values.
_GOLDEN_RATIO_32 = np.uint32(0x9E3779B1)
# (shift, multiplier) for each round: the constants of Chris Wellons's "triple32" integer hash.
_HASH_ROUNDS = ((17, 0xED5AD4BB), (11, 0xAC4C1B51), (15, 0x31848BAB))


class Grid(NamedTuple):
    """The shape of a random array, and its sharding on an explicit mesh."""

    shape: tuple[int, ...]
    sharding: NamedSharding | None = None

    def with_shape(self, shape: tuple[int, ...]) -> "Grid":
        """Returns a grid of `shape` over the leading axes, replicated on those that change size."""
        if self.sharding is None:
            return Grid(shape)
        axes = zip(self.sharding.spec, shape, self.shape, strict=False)
        spec = [mesh_axes if size == old_size else None for mesh_axes, size, old_size in axes]
        return Grid(shape, self.sharding.update(spec=jax.P(*spec)) if any(spec) else None)


def derive_seed_words(key: Array) -> Array:
    """Consumes a key and returns four uint32 words, each of which depends on all of the key."""
    if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        jax.random.bits(key, (0,))  # Marks the key as consumed for jax_debug_key_reuse.
        key = jax.random.key_data(key)
    seed = (lax.iota(np.uint32, 4) + 1) * _GOLDEN_RATIO_32
    for word in key:
        seed = derive_substream(seed, word)
    return prevent_fusion(seed)


def prevent_fusion(words: Array) -> Array:
    """Returns `words` unchanged, in a form that XLA:CPU does not recompute in each consumer.

    XLA duplicates cheap operations, but not a division. Only LLVM folds this divisor to 1.
    """
    return lax.div(words, (words | 1) & 1)


def derive_substream(seed: Array, index: Array | int) -> Array:
    """Returns an independent seed for each uint32 `index`."""
    return _mix_bits(_mix_bits(_mix_bits(seed, index, 0), 0, 1), 0, 2)


def generate_bits(seed: Array, grid: Grid) -> Array:
    """Returns uniform uint32s. Use the high bits, which are the best mixed, and not a modulo."""
    words = list(seed)
    if math.prod(grid.shape) > 2**32:
        high = _compute_index_high_word(grid)
        factors = [_GOLDEN_RATIO_32, *(np.uint32(multiplier) for _, multiplier in _HASH_ROUNDS)]
        words = [word ^ (high * factor) for word, factor in zip(words, factors, strict=True)]
    return hash_indices(words, lambda: _compute_linear_index(grid, np.uint32))


def hash_indices(words: Sequence[Array], compute_indices: Callable[[], Array]) -> Array:
    """Returns the bits for the seed `words` at the row-major indices from `compute_indices()`."""
    # `checkpoint` makes the indices depend on the seed. They are loop-invariant, so differentiating
    # a `lax.scan` would otherwise hoist them out of the loop and store them.
    counter = jax.checkpoint(
        lambda word: compute_indices() * _GOLDEN_RATIO_32 + word, prevent_cse=False
    )(words[0])
    bits = _mix_bits(_mix_bits(counter, words[1], 0), words[2], 1)
    # Without this sum the hash is a bijection, and a large mask's drop count varies too little.
    return _mix_bits(bits + counter, words[3], 2)


def _mix_bits(bits: Array, word: Array | int, round_index: int) -> Array:
    shift, multiplier = _HASH_ROUNDS[round_index]
    return (bits ^ (bits >> shift) ^ word) * np.uint32(multiplier)


def _compute_linear_index(grid: Grid, dtype: type[np.uint32 | np.float32]) -> Array:
    """Returns each element's row-major index: modulo 2^32 as uint32, or rounded as float32.

    Every term has the full shape, since a GPU would launch a separate kernel for a smaller one.
    """
    linear_index = jnp.zeros(grid.shape, dtype, out_sharding=grid.sharding)
    for axis, size in enumerate(grid.shape):
        if size > 1:
            stride = np.uint64(math.prod(grid.shape[axis + 1 :])).astype(dtype)
            index = lax.broadcasted_iota(dtype, grid.shape, axis, out_sharding=grid.sharding)
            linear_index += index * stride
    return linear_index


def _compute_index_high_word(grid: Grid) -> Array:
    """Returns the high 32 bits of each element's linear index, without 64-bit types.

    For an array under 2^48 elements, the float32 index is within 2^31 of the exact one, so
    subtracting the exact low word and rounding gives the exact high word.
    """
    rounded_index = _compute_linear_index(grid, np.float32)
    high_part = rounded_index - _compute_linear_index(grid, np.uint32).astype(np.float32)
    return (high_part * 2.0**-32 + 0.5).astype(np.uint32)
