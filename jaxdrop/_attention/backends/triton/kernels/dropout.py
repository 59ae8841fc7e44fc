"""The dropout mask of a tile, generated in registers."""

import triton
import triton.language as tl


@triton.jit
def load_scale(DropoutScale, b, P: tl.constexpr):
    """Returns 1 / (1 - rate)."""
    if P.rate is not None:
        return tl.load(DropoutScale + b * P.rate.batch)
    else:
        return tl.full([], 1, tl.float32)


@triton.jit
def load_row_bits(RowFactor, RowOffset, Threshold, b, h, rows, P: tl.constexpr):
    if P.rate is not None:
        head = b * P.row.batch + h * P.row.head
        factor = tl.load(RowFactor + head + rows)
        offset = tl.load(RowOffset + head + rows)
        return factor, offset, tl.load(Threshold + b * P.rate.batch)
    else:
        return rows, rows, rows


@triton.jit
def load_column_bits(ColumnBits, b, h, columns, P: tl.constexpr):
    if P.rate is not None:
        return tl.load(ColumnBits + b * P.column.batch + h * P.column.head + columns)
    else:
        return columns


@triton.jit
def apply_mask(x, row_bits, column, P: tl.constexpr):
    """Returns the tile `x` with 0 at the dropped weights."""
    if P.rate is not None:
        factor, offset, threshold = row_bits
        if P.is_dkv:
            bits = factor[None, :] * column[:, None] + offset[None, :]
        else:
            bits = factor[:, None] * column[None, :] + offset[:, None]
        x = zero_below(x, bits, threshold)
    return x


@triton.jit
def zero_below(x, bits, threshold):
    """Returns `tl.where(bits >= threshold, x, 0)`.

    With `tl.where`, LLVM moves the select after the rounding to 16 bits and packs the predicates
    into a word, which takes three more instructions for each weight.
    """
    return tl.inline_asm_elementwise(
        "{ .reg .pred keep; setp.ge.u32 keep, $2, $3; selp.f32 $0, $1, 0f00000000, keep; }",
        "=f,f,r,r",
        [x, bits, threshold],
        dtype=tl.float32,
        is_pure=True,
        pack=1,
    )
