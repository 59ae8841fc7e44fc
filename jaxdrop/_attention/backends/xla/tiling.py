"""The tile sizes of the XLA back end."""

import math
from typing import NamedTuple

from jaxdrop._attention.problem import Operands, Settings, Target, is_symbolic
from jaxdrop._attention.spans import balance_span_size


class _TileLimits(NamedTuple):
    tile_elements: int  # The number of weights in one tile, on one device.
    max_untiled: int  # Up to this many elements are one tile, since a loop would cost more.
    max_block: int  # The maximum side length of a tile.
    min_block: int  # The minimum, where smaller tiles allow more to be skipped.


_CPU = _TileLimits(2**20, 2**22, 1024, 256)  # Tiles fit in the cache.
_CPU_INFERENCE = _TileLimits(2**23, 2**23, 1024, 256)  # XLA streams them through the cache.
_ACCELERATOR = _TileLimits(2**26, 2**26, 4096, 512)  # Tiles saturate the device.

# If XLA partitions the loop itself, up to this many queries are one tile, and so stay sharded.
MAX_UNTILED_QUERIES = 512


class Tiling(NamedTuple):
    """The number of examples, key heads, queries and keys in a tile."""

    batch_size: int
    key_heads: int
    block_m: int
    block_n: int


def get_tile_elements(target: Target) -> int:
    """Returns about how many weights a tile holds, over all devices."""
    limits = _CPU if target.platform == "cpu" else _ACCELERATOR
    return target.device_count * limits.tile_elements


def choose_tiling(target: Target, settings: Settings, operands: Operands) -> Tiling:
    batch, heads, q_len, kv_len = operands.weights_shape
    _, _, key_heads, head_dim = operands.k.shape
    if is_symbolic(heads, q_len, kv_len, key_heads):
        return Tiling(batch, key_heads, q_len, kv_len)
    batch_size = 1 if is_symbolic(batch) else batch
    limits = _get_tile_limits(target, settings, operands)
    is_sparse = _is_mask_per_query(settings, operands) and q_len > limits.min_block
    # Keys and values take memory too, which matters if there are few queries.
    elements = batch_size * heads * (q_len + head_dim) * kv_len
    if not is_sparse and elements <= limits.max_untiled * target.device_count:
        return Tiling(batch, key_heads, q_len, kv_len)

    # A loop along an axis that may be sharded would gather it at every step.
    is_unchunked = target.device_count > 1 or is_symbolic(batch)
    tile_heads = batch_size * heads / target.device_count / 2 if is_unchunked else heads / key_heads
    block = min(limits.max_block, int(math.sqrt(limits.tile_elements / tile_heads)))
    if is_sparse:
        block = min(block, max(q_len // 16, limits.min_block))
    block = max(block // 128, 1) * 128
    is_untiled = target.device_count > 1 and q_len <= MAX_UNTILED_QUERIES
    block_m = q_len if is_untiled else balance_span_size(q_len, block)
    block_n = balance_span_size(kv_len, block if is_sparse else max(block * block // block_m, 128))
    if is_unchunked:
        return Tiling(batch, key_heads, block_m, block_n)

    capacity = max(limits.tile_elements // ((heads // key_heads * block_m + head_dim) * block_n), 1)
    if capacity < key_heads:
        return Tiling(1, _find_largest_divisor(key_heads, capacity), block_m, block_n)
    # An example in two overlapping chunks would count twice in a gradient summed over the batch.
    get_size = _find_largest_divisor if settings.gradients else balance_span_size
    return Tiling(get_size(batch, capacity // key_heads), key_heads, block_m, block_n)


def _get_tile_limits(target: Target, settings: Settings, operands: Operands) -> _TileLimits:
    if target.platform != "cpu":
        return _ACCELERATOR
    is_eval = not settings.save_stats and operands.dropout is None and not target.differentiable
    return _CPU_INFERENCE if is_eval and not _is_mask_per_query(settings, operands) else _CPU


def _is_mask_per_query(settings: Settings, operands: Operands) -> bool:
    """Returns whether the attention mask differs between queries."""
    options = settings.left, settings.right, operands.segment_ids
    mask_differs = operands.mask is not None and 1 not in operands.mask.shape[2:]
    return mask_differs or any(option is not None for option in options)


def _find_largest_divisor(number: int, maximum: int) -> int:
    return next(size for size in range(min(number, maximum), 0, -1) if number % size == 0)
