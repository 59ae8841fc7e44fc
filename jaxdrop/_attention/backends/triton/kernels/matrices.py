"""Row blocks of one head of q, k, v or their gradients. `M` is the `config.MatrixShape`.

Triton's block sizes are powers of 2, so a block is a pair: `M.block_d` features, then
`M.block_d_tail` more. A head_dim of 80 is 64 + 16. If the tail is 0, its code is eliminated.
"""

import triton
import triton.language as tl


@triton.jit
def make_accumulator(M: tl.constexpr, P: tl.constexpr):
    main = tl.full([P.block_outer, M.block_d], 0, tl.float32)
    return main, tl.full([P.block_outer, M.block_d_tail], 0, tl.float32) if M.block_d_tail else main


@triton.jit
def load_rows(X, b, h, rows, M: tl.constexpr):
    """Returns rows of a (B, length, heads, D) array, with zeros outside it."""
    return load_masked(X, b, h, rows, tl.full([1, 1], 1, tl.int1), M)


@triton.jit
def load_masked(X, b, h, rows, row_mask, M: tl.constexpr):
    """Returns the same as `load_rows`, with zeros also where `row_mask` is False."""
    pointers, in_bounds = _get_pointers(X, b, h, rows, 0, M.block_d, M)
    main = tl.load(pointers, in_bounds & row_mask, 0.0)
    if M.block_d_tail:
        pointers, in_bounds = _get_pointers(X, b, h, rows, M.block_d, M.block_d_tail, M)
        return main, tl.load(pointers, in_bounds & row_mask, 0.0)
    else:
        return main, main


@triton.jit
def store_rows(X, x, b, h, rows, M: tl.constexpr):
    pointers, in_bounds = _get_pointers(X, b, h, rows, 0, M.block_d, M)
    tl.store(pointers, x[0].to(X.dtype.element_ty), in_bounds)
    if M.block_d_tail:
        pointers, in_bounds = _get_pointers(X, b, h, rows, M.block_d, M.block_d_tail, M)
        tl.store(pointers, x[1].to(X.dtype.element_ty), in_bounds)


@triton.jit
def multiply(x, factor):
    return x[0] * factor, x[1] * factor


@triton.jit
def dot_transposed(x, y, M: tl.constexpr, P: tl.constexpr):
    """Returns `x @ y.T`."""
    product = tl.dot(x[0], tl.trans(y[0]), input_precision=P.precision)
    if M.block_d_tail:
        product = tl.dot(x[1], tl.trans(y[1]), product, input_precision=P.precision)
    return product


@triton.jit
def accumulate_dot(acc, weights, y, M: tl.constexpr, P: tl.constexpr):
    """Returns `acc + weights @ y`."""
    if P.precision == "tf32":  # Compensates for the mean error of truncation to TF32.
        weights *= 1 + 2**-11.5
    weights = weights.to(y[0].dtype)
    main = tl.dot(weights, y[0], acc[0], input_precision=P.precision)
    if M.block_d_tail:
        return main, tl.dot(weights, y[1], acc[1], input_precision=P.precision)
    else:
        return main, acc[1]


@triton.jit
def dot_rows(x, y, M: tl.constexpr):
    """Returns `sum(x * y, 1)`."""
    acc = tl.sum(x[0].to(tl.float32) * y[0].to(tl.float32), 1)
    if M.block_d_tail:
        acc += tl.sum(x[1].to(tl.float32) * y[1].to(tl.float32), 1)
    return acc


@triton.jit
def _get_pointers(X, b, h, rows, start: tl.constexpr, width: tl.constexpr, M: tl.constexpr):
    """Returns pointers to `width` features of `rows` from `start`, and their bounds mask."""
    features = start + tl.arange(0, width)[None, :]
    in_bounds = tl.full([1, 1], 1, tl.int1)
    if tl.constexpr(M.length) % rows.shape[0] != 0:
        in_bounds &= rows[:, None] < M.length
    if start + width > M.head_dim:
        in_bounds &= features < M.head_dim
    head = X + (b * M.length * M.heads + h) * M.head_dim
    return head + (rows[:, None] * (M.heads * M.head_dim) + features), in_bounds
