"""The block mask: which tiles of the weights are fully masked, partly masked or unmasked."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdrop._attention.masking import Interval, all_in_range, any_in_range
from jaxdrop._attention.problem import Operands, Segments, Settings

BlockArray = np.ndarray | Array


class BlockMask(NamedTuple):
    """Both arrays broadcast against (B, H, row tiles, column tiles), with the last two in full.

    They are NumPy arrays if the attention mask depends only on the static settings.
    """

    nonempty: BlockArray  # The tile has an unmasked element. False positives are allowed.
    full: BlockArray  # The tile has no masked element. False negatives are allowed.


def compute_block_mask(
    settings: Settings, operands: Operands, block_m: int, block_n: int
) -> BlockMask:
    """Returns the block mask for tiles of `block_m` queries and `block_n` keys."""
    _, _, q_len, kv_len = operands.weights_shape
    q_first = np.arange(0, q_len, block_m, dtype=np.int32).reshape(1, 1, -1, 1)
    k_first = np.arange(0, kv_len, block_n, dtype=np.int32).reshape(1, 1, 1, -1)
    q_last = np.minimum(q_first + block_m, q_len) - 1
    k_last = np.minimum(k_first + block_n, kv_len) - 1
    tiles = Interval(q_first, q_last), Interval(k_first, k_last)
    ones = np.ones((1, 1, q_first.size, k_first.size), bool)
    nonempty = any_in_range(settings, operands, *tiles) & ones
    full = all_in_range(settings, operands, *tiles) & ones
    if operands.mask is not None:
        any_by_row = split_axis(operands.mask, 3, block_n).any(4)
        nonempty = split_axis(any_by_row, 2, block_m).any(3) & nonempty
        full = split_axis(split_axis(operands.mask, 3, block_n).all(4), 2, block_m).all(3) & full
    if operands.segment_ids is not None:
        segment_mask = _compute_segment_block_mask(operands.segment_ids, block_m, block_n)
        nonempty, full = segment_mask.nonempty & nonempty, segment_mask.full & full
    return BlockMask(nonempty, nonempty & full)


def _compute_segment_block_mask(segments: Segments, block_m: int, block_n: int) -> BlockMask:
    """Compares a summary of each tile's query ids with one of its key ids, instead of all pairs.

    A summary has the minimum and maximum id, which suffice for sorted ids, and for unsorted ids two
    32-bit Bloom filters, in each of which every id sets one bit.
    """

    def summarize_ids(ids: Array, axis: int, size: int) -> tuple[Array, ...]:
        ids = split_axis(ids, axis, size)
        word = ids.astype(np.uint32)
        hashes = word & 31, word * np.uint32(0x9E3779B1) >> 27
        filters = (lax.reduce_or(np.uint32(1) << bit, [axis + 1]) for bit in hashes)
        return ids.min(axis + 1), ids.max(axis + 1), *filters

    q_min, q_max, *q_filters = summarize_ids(segments.queries, 2, block_m)
    k_min, k_max, *k_filters = summarize_ids(segments.keys, 3, block_n)
    nonempty = (q_min <= k_max) & (k_min <= q_max)
    for q_filter, k_filter in zip(q_filters, k_filters, strict=True):
        nonempty &= q_filter & k_filter != 0
    return BlockMask(nonempty, (q_min == k_max) & (k_min == q_max))


def split_axis(x: Array, axis: int, size: int) -> Array:
    """Splits `axis` into edge-padded blocks of `size`, unless `x` is broadcast along it."""
    size = 1 if x.shape[axis] == 1 else size
    x = pad_to_multiple(x, axis, size, mode="edge")
    return x.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :])


def pad_to_multiple(x: Array, axis: int, multiple: int, **options: Any) -> Array:
    """Pads `axis` to a multiple of `multiple`. `options` are passed to `jnp.pad`."""
    widths = [(0, -size % multiple if i == axis else 0) for i, size in enumerate(x.shape)]
    return jnp.pad(x, widths, **options)


def find_block_ranges(nonempty: BlockArray, full: BlockArray) -> BlockArray:
    """Returns the next range of nonempty blocks from each index of the last axis, and its end.

    A range is (start, full_start, full_end, end), on a new axis. Blocks in [start, end) are
    nonempty, and those in [full_start, full_end) need no masking. Without a range, all are equal.
    """
    xp: Any = np if isinstance(nonempty, np.ndarray) else jnp
    count = nonempty.shape[-1]
    predicates = xp.stack(xp.broadcast_arrays(nonempty, full, ~full, ~nonempty))
    indices = xp.where(predicates, np.arange(count, dtype=np.int32).reshape(1, 1, 1, 1, -1), count)
    indices = xp.pad(indices, [(0, 0)] * 4 + [(0, 1)], constant_values=count)
    if xp is np:
        indices = np.minimum.accumulate(indices[..., ::-1], -1)[..., ::-1]
    else:
        indices = lax.cummin(
            indices.astype(np.int16 if count < 2**15 else np.int32), 4, reverse=True
        )
    start, next_full, next_partial, next_empty = indices
    end = xp.take_along_axis(next_empty, start, -1)
    full_start = xp.minimum(next_full, end)
    full_end = xp.minimum(xp.take_along_axis(next_partial, full_start, -1), end)
    return xp.stack([start, full_start, full_end, end], -1)


def compact_block_ranges(ranges: BlockArray) -> Array:
    """Compacts the result of `find_block_ranges` to list each nonempty range once, in order.

    The last entry along axis 3 holds the number of ranges. Unused entries are undefined.
    """
    start, end = ranges[..., :-1, 0], ranges[..., :-1, 3]
    previous_end = jnp.pad(end[..., :-1], [(0, 0)] * 3 + [(1, 0)])
    is_new = (start < end) & (end != previous_end)
    indices = jnp.argsort(~is_new, stable=True)
    range_count = is_new.sum(3, ranges.dtype)[..., None, None].repeat(4, 4)
    return jnp.concatenate([jnp.take_along_axis(ranges, indices[..., None], 3), range_count], 3)
