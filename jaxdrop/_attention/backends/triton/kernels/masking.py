"""The block ranges that a program iterates over, and the attention mask of a tile.

A tile has a row for each position in `outer`, and its columns are inner block number `n`.
"""

import triton
import triton.language as tl


@triton.jit
def get_positions(outer, n, P: tl.constexpr):
    """Returns a tile's query and key positions, shaped to broadcast against it."""
    inner = n * P.block_inner + tl.arange(0, P.block_inner)
    if P.is_dkv:
        return inner[None, :], outer[:, None]
    else:
        return outer[:, None], inner[None, :]


@triton.jit
def get_ranges_pointer(Ranges, b, h, block, P: tl.constexpr):
    """Returns a pointer to this program's row of the table from `passes._make_block_ranges`."""
    return Ranges + b * P.ranges.batch + h * P.ranges.head + block.to(tl.int64) * P.ranges.row


@triton.jit
def load_range_count(Ranges, P: tl.constexpr):
    """Returns a program's number of block ranges. If it is always 1, their loop is eliminated."""
    if P.has_multiple_ranges:
        return tl.load(Ranges + 4 * P.max_range_count).to(tl.int32)
    else:
        return 1


@triton.jit
def load_range(Ranges, range_index):
    """Returns a range's block indices: (start, full_start, full_end, end)."""
    pointer = Ranges + range_index * 4
    start, full_start = tl.load(pointer).to(tl.int32), tl.load(pointer + 1).to(tl.int32)
    return start, full_start, tl.load(pointer + 2).to(tl.int32), tl.load(pointer + 3).to(tl.int32)


@triton.jit
def load_key_mask(KeyMask, b, kv_head, columns, start, end, P: tl.constexpr):
    """Returns which of these keys any query attends to, as a column vector.

    The flags are bytes, or Triton would give their load some of the keys' pipeline stages. They are
    not read in the full blocks, from `start` to `end`.
    """
    if P.key_mask is not None:
        flags = KeyMask + b * P.key_mask.batch + kv_head * P.key_mask.head + columns[:, None]
        if P.has_bias:
            return tl.load(flags) != 0
        else:
            is_partial = (columns < start * P.block_inner) | (columns >= end * P.block_inner)
            return tl.load(flags, is_partial[:, None], 1) != 0
    else:
        return tl.full([1, 1], 1, tl.int1)


@triton.jit
def load_mask_args(
    Mask, QSegment, KVSegment, QLength, KVLength, Prefix, Offset, b, h, P: tl.constexpr
):
    """Returns the pointers and scalars that `apply_attention_mask` needs for one head."""
    q_len, kv_len, prefix, offset = P.q.length, P.k.length, 0, 0
    if P.mask is not None:
        Mask += b * P.mask.batch + h * P.mask.head
    if P.q_segment is not None:
        QSegment += b * P.q_segment.batch
        KVSegment += b * P.kv_segment.batch
    if P.q_length is not None:
        q_len = tl.minimum(tl.load(QLength + b * P.q_length.batch), q_len)
    if P.kv_length is not None:
        kv_len = tl.minimum(tl.load(KVLength + b * P.kv_length.batch), kv_len)
    if P.prefix is not None:
        prefix = tl.load(Prefix + b * P.prefix.batch)
    if P.offset is not None:
        offset = tl.load(Offset + b * P.offset.batch)
    return Mask, QSegment, KVSegment, q_len, kv_len, prefix, offset


@triton.jit
def apply_attention_mask(scores, mask_args, outer, n, P: tl.constexpr):
    """Returns `scores` with -inf at the masked elements."""
    Mask, QSegment, KVSegment, q_len, kv_len, prefix, offset = mask_args
    i, j = get_positions(outer, n, P)
    mask = tl.full([1, 1], 1, tl.int1)
    if P.left is not None:
        mask &= j >= i + offset - P.left
    if P.right is not None:
        mask &= j <= i + offset + P.right
    if P.prefix is not None:
        mask |= j < prefix
    if P.q_length is not None:
        mask &= i < q_len
    if P.kv_length is not None or P.mask_key_padding:
        mask &= j < kv_len
    if P.q_segment is not None:
        mask &= tl.load(QSegment + i) == tl.load(KVSegment + j)
    if P.mask is not None:  # One or two words for each row: see `passes._pack_mask_bits`.
        word_index = tl.cast(n * P.block_inner // 32, tl.int64)
        words = Mask + word_index * P.mask.row + outer * P.mask.column
        word, bit = tl.load(words)[:, None], tl.arange(0, P.block_inner)[None, :]
        if P.block_inner > 32:
            word = tl.where(bit < 32, word, tl.load(words + P.mask.row)[:, None])
        mask &= (word >> ((n * P.block_inner + bit) & 31).to(tl.uint32)) & 1 != 0
    return tl.where(mask, scores, float("-inf"))
