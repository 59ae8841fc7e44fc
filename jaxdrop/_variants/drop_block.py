"""DropBlock's mask: samples the first corner of each block, and dilates it to the block's size."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdrop._core.generator import Grid, generate_bits
from jaxdrop._core.noise import rate_to_threshold
from jaxdrop._variants.dropout import DropoutVariant

_FRACTION_BITS = 22  # The low bits of a rate's threshold, which interpolate between table entries.


@dataclasses.dataclass(frozen=True)
class DropBlockVariant(DropoutVariant):
    """Zeroes every block whose first corner is drawn. `block` has a size for each axis."""

    block: tuple[int, ...] = ()
    is_sharded: bool = False

    is_fusible = False

    def draw_noise(self, seed: Array, grid: Grid, rate: Array) -> Array:
        block = tuple(max(min(pair), 1) for pair in zip(self.block, grid.shape, strict=True))
        corners = tuple(size - b + 1 for size, b in zip(grid.shape, block, strict=True))
        limit = _interpolate_threshold(rate, _build_threshold_table(corners, block))
        draw = functools.partial(_draw_block_mask, grid.with_shape(corners), block)
        if self.is_sharded or 0 in grid.shape:
            mask = draw(seed, limit)
        else:
            mask = lax.platform_dependent(
                seed, limit, cpu=functools.partial(draw, flatten=True), default=draw
            )
        return mask & jnp.full(grid.shape, rate.astype(np.float32) < 1, out_sharding=grid.sharding)


def _draw_block_mask(
    corners: Grid, block: tuple[int, ...], seed: Array, limit: Array, flatten: bool = False
) -> Array:
    """Samples the corners on the grid `corners`, and dilates them to `block`, one axis at a time.

    XLA:CPU vectorises only the last axis, so with `flatten` each step merges its axis with all
    later ones. That would lose their sharding on a mesh, and copy the mask on a TPU.
    """
    shape = list(corners.shape)
    axes = [axis for axis, size in enumerate(block) if size > 1]

    def flatten_shape(axis: int) -> tuple[int, ...]:
        return (*shape[:axis], math.prod(shape[axis:]))

    grid = Grid(flatten_shape(min(axes, default=0))) if flatten else corners
    mask = generate_bits(seed, grid) >= limit
    for axis in axes:
        if flatten:
            stride = math.prod(shape[axis + 1 :])
            mask = _dilate_axis(mask.reshape(flatten_shape(axis)), axis, block[axis], stride)
        else:
            mask = _dilate_axis(mask, axis, block[axis], 1)
        shape[axis] += block[axis] - 1
    return mask.reshape(shape)


def _dilate_axis(mask: Array, axis: int, size: int, stride: int) -> Array:
    """Extends `axis` of `mask`, so that each False becomes `size` of them, `stride` apart."""

    def set_axis(value: int, sizes: tuple[int, ...] = (1,) * mask.ndim) -> tuple[int, ...]:
        return (*sizes[:axis], value, *sizes[axis + 1 :])

    # XLA does not vectorise a padded `reduce_window`, and it folds `lax.pad` into the window.
    shape = set_axis((size - 1) * stride, mask.shape)
    padding = jnp.ones_like(mask, shape=shape, out_sharding=jax.typeof(mask).sharding)
    padded = lax.concatenate([padding, mask, padding], axis)
    return lax.reduce_window(
        padded, True, lax.bitwise_and, set_axis(size), window_dilation=set_axis(stride)
    )


@functools.lru_cache(maxsize=64)
def _build_threshold_table(corners: tuple[int, ...], block: tuple[int, ...]) -> np.ndarray:
    """Returns the corner threshold that gives each of evenly spaced rates as the mean drop rate.

    An element that `n` possible blocks cover is kept with probability `(1 - p)^n`.
    """
    coverage, weights = np.ones(1), np.ones(1)
    for count, size in zip(corners, block, strict=True):
        if size > 1:
            overlaps = np.convolve(np.ones(count), np.ones(size))
            values, counts = np.unique(overlaps, return_counts=True)
            coverage, inverse = np.unique(np.outer(coverage, values).ravel(), return_inverse=True)
            weights = np.bincount(inverse, np.outer(weights, counts / counts.sum()).ravel())
    rates = np.linspace(0, 1, 2 ** (32 - _FRACTION_BITS) + 1)
    lower_bound = np.zeros_like(rates)
    for bit in reversed(range(32)):  # Bisects for the largest threshold within each rate.
        candidate = lower_bound + 2.0**bit
        dropped = 1 - (1 - candidate[:, None] / 2**32) ** coverage @ weights
        lower_bound = np.where(dropped <= rates, candidate, lower_bound)
    return lower_bound.astype(np.uint32)


def _interpolate_threshold(rate: Array, table: np.ndarray) -> Array:
    """Interpolates `table` at `rate`. Its one float product rounds the same on all devices."""
    fixed_point = rate_to_threshold(rate)
    index = (fixed_point >> _FRACTION_BITS).astype(np.int32)
    low, high = lax.dynamic_slice(jnp.asarray(table), (index,), (2,))
    fraction = (fixed_point & (2**_FRACTION_BITS - 1)).astype(np.float32) * 2.0**-_FRACTION_BITS
    return low + ((high - low).astype(np.float32) * fraction).astype(np.uint32)
