"""From a tile of q @ k.T to its softmax: the scale, the soft cap and the biases."""

import triton
import triton.language as tl

from jaxdrop._attention.backends.triton.kernels.masking import get_positions

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def load_scale(Scale, b, P: tl.constexpr):
    """Returns the softmax scale, and the factor that converts a score to a base-2 exponent."""
    if P.scale is not None:
        value = tl.load(Scale + b * P.scale.batch)
    else:
        value = tl.full([], P.static_scale, tl.float32)
    if P.scale_before_exp:
        return value, tl.full([], LOG2_E, tl.float32)
    else:
        return value, value * LOG2_E


@triton.jit
def apply_soft_cap(products, scale, P: tl.constexpr):
    """Returns the scores before any bias: soft-capped, or scaled if `P.scale_before_exp`."""
    if P.soft_cap is not None:
        x = products * (scale / P.soft_cap)
        products = P.soft_cap * (_approximate_tanh(x) if P.approximate_tanh else _compute_tanh(x))
    elif P.scale_before_exp:
        products *= scale
    return products


@triton.jit
def backprop_soft_cap(d_scores, capped, P: tl.constexpr):
    """Returns the gradient of the soft cap's input, given that of its output."""
    if P.soft_cap is not None:
        d_scores *= 1 - capped * capped * (1 / (P.soft_cap * P.soft_cap))
    return d_scores


@triton.jit
def _compute_tanh(x):
    """Returns tanh, by a series near 0, where a large cap would amplify the rounding error."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * 0.0213)))
    return tl.where(square < 0.0625, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))


@triton.jit
def _approximate_tanh(x):
    """Returns tanh to 11 bits, in one instruction."""
    return tl.inline_asm_elementwise(
        "tanh.approx.f32 $0, $1;", "=f,f", [x], dtype=tl.float32, is_pure=True, pack=1
    )


@triton.jit
def add_biases(scores, Bias, RelBias, b, h, outer, n, P: tl.constexpr):
    """Adds the biases. A bias of -inf masks a score even if that is NaN or infinite."""
    if P.bias is not None:
        pointers, in_bounds = _get_bias_pointers(Bias, b, h, outer, n, P)
        scores = _add_bias(scores, tl.load(pointers, in_bounds, 0.0))
    if P.rel_bias is not None:
        i, j = get_positions(outer, n, P)
        head = RelBias + b * P.rel_bias.batch + h * P.rel_bias.head + (P.q.length - 1)
        biased = _add_bias(scores, tl.load(head + (j - i), _get_bounds_mask(i, j, P), 0.0))
        scores = biased if P.bias is None else tl.where(scores == float("-inf"), scores, biased)
    return scores


@triton.jit
def _add_bias(scores, bias):
    bias = bias.to(tl.float32)
    return tl.where(bias == float("-inf"), bias, scores + bias)


@triton.jit
def add_bias_gradients(DBias, DRelBias, d_scores, b, h, block, n, P: tl.constexpr):
    """Adds the gradient of a tile that has a row for each query."""
    if P.needs_d_bias:
        rows = block * P.block_outer + tl.arange(0, P.block_outer)
        pointers, in_bounds = _get_bias_pointers(DBias, b, h, rows, n, P)
        tl.atomic_add(pointers, d_scores, in_bounds, sem="relaxed")
    if P.needs_d_rel_bias:
        # Rotating row i left by i aligns the diagonals as columns, several in each column.
        columns = tl.arange(0, P.block_inner)
        shifted = tl.arange(0, P.block_outer)[:, None] + columns[None, :]
        rotated = tl.gather(d_scores, shifted % P.block_inner, 1)
        head = DRelBias + b * P.rel_bias.batch + h * P.rel_bias.head
        for wrap in tl.static_range(
            tl.constexpr((P.block_outer + P.block_inner - 2) // P.block_inner + 1)
        ):
            sums = tl.sum(tl.where(shifted // P.block_inner == wrap, rotated, 0.0), 0)
            index = (n - wrap) * P.block_inner + columns - block * P.block_outer + (P.q.length - 1)
            is_valid = (index >= 0) & (index < P.q.length + P.k.length - 1)
            tl.atomic_add(head + index, sums, is_valid, sem="relaxed")


@triton.jit
def _get_bias_pointers(Bias, b, h, outer, n, P: tl.constexpr):
    """Returns pointers to a tile of one head's bias, and their bounds mask."""
    i, j = get_positions(outer, n, P)
    head = Bias + b * P.bias.batch + h * P.bias.head
    return head + i.to(tl.int64) * P.bias.row + j * P.bias.column, _get_bounds_mask(i, j, P)


@triton.jit
def _get_bounds_mask(i, j, P: tl.constexpr):
    in_bounds = tl.full([1, 1], 1, tl.int1)
    if P.needs_bounds_check:
        in_bounds &= (i < P.q.length) & (j < P.k.length)
    return in_bounds


@triton.jit
def compute_weights(scores, row_max, log2_row_sum, exp2_scale, P: tl.constexpr):
    """Returns the softmax weights. A bias may be -1e38, so `row_max` is then subtracted first."""
    if P.has_bias:
        scores -= row_max
    return tl.exp2(scores * exp2_scale - log2_row_sum)
