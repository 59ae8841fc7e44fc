"""The forward, dQ and dK/dV kernels.

A program writes `P.block_outer` queries or keys of one head. It loops over the other sequence in
blocks of `P.block_inner`, through each range of nonempty blocks. No two programs write the same
element, except in the gradients of the biases.

A loop carries only floating-point accumulators. Triton 3.6 and 3.7 drop the update of a carried
value that is used only as the bound of an inner loop (triton-lang/triton#9036).

Triton 3.6 can pass a field of `P` to a function only if it is first declared `tl.constexpr`, as
`Q_SHAPE` and the other shapes are.
"""

import triton
import triton.language as tl

from jaxdrop._attention.backends.triton.kernels import dropout, logits, masking, matrices

# Hoisting out of the range loop spills registers in Triton 3.6, and saves some in later versions.
_HOISTING_SPILLS = tl.constexpr(triton.__version__.startswith("3.6."))


@triton.jit
def forward(
    Q, K, V, Scale, Bias, RelBias, Mask, KeyMask, QSegment, KVSegment, QLength, KVLength,
    Prefix, Offset, Threshold, DropoutScale, RowFactor, RowOffset, ColumnBits, Ranges,
    Output, Log2RowSum, RowMax, P: tl.constexpr,
):  # fmt: skip
    """Writes one block of the output, and its softmax statistics."""
    Q_SHAPE: tl.constexpr = P.q
    K_SHAPE: tl.constexpr = P.k
    V_SHAPE: tl.constexpr = P.v
    O_SHAPE: tl.constexpr = P.output
    b, h, block = _get_program_indices(P.q.heads, P.block_count, True)
    rows = block * P.block_outer + tl.arange(0, P.block_outer)
    q = matrices.load_rows(Q, b, h, rows, Q_SHAPE)
    scale, exp2_scale = logits.load_scale(Scale, b, P)
    mask_args = masking.load_mask_args(
        Mask, QSegment, KVSegment, QLength, KVLength, Prefix, Offset, b, h, P
    )
    row_bits = dropout.load_row_bits(RowFactor, RowOffset, Threshold, b, h, rows, P)

    row_max = tl.full([P.block_outer], P.initial_max, tl.float32)
    row_sum = tl.full([P.block_outer], 0, tl.float32)
    output = matrices.make_accumulator(O_SHAPE, P)
    Ranges = masking.get_ranges_pointer(Ranges, b, h, block, P)
    for range_index in tl.range(masking.load_range_count(Ranges, P), disable_licm=_HOISTING_SPILLS):
        start, full_start, full_end, end = masking.load_range(Ranges, range_index)
        for n in range(start, end):
            columns = n * P.block_inner + tl.arange(0, P.block_inner)
            column_bits = dropout.load_column_bits(ColumnBits, b, h, columns, P)
            kv_head = h // P.group_size
            key_mask = masking.load_key_mask(KeyMask, b, kv_head, columns, full_start, full_end, P)
            k = matrices.load_masked(K, b, kv_head, columns, key_mask, K_SHAPE)
            scores = logits.apply_soft_cap(matrices.dot_transposed(q, k, K_SHAPE, P), scale, P)
            scores = logits.add_biases(scores, Bias, RelBias, b, h, rows, n, P)
            if P.has_leading_partial or P.has_trailing_partial:
                if (n < full_start) | (n >= full_end):
                    scores = masking.apply_attention_mask(scores, mask_args, rows, n, P)
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            rescale_factor = tl.exp2((row_max - new_max) * exp2_scale)
            row_max = new_max
            shift = 0.0 if P.has_bias else (row_max * exp2_scale)[:, None]
            weights = logits.compute_weights(scores, row_max[:, None], shift, exp2_scale, P)
            row_sum = row_sum * rescale_factor + tl.sum(weights, 1)
            kept = dropout.apply_mask(weights, row_bits, column_bits, P)
            v = matrices.load_masked(V, b, kv_head, columns, key_mask, V_SHAPE)
            output = matrices.multiply(output, rescale_factor[:, None])
            output = matrices.accumulate_dot(output, kept, v, V_SHAPE, P)

    row_sum = tl.where(row_sum == 0, float("inf"), row_sum)
    output = matrices.multiply(output, (dropout.load_scale(DropoutScale, b, P) / row_sum)[:, None])
    matrices.store_rows(Output, output, b, h, rows, O_SHAPE)
    if P.save_stats:
        if P.has_bias:
            _store_row_stats(RowMax, row_max, b, h, rows, P)
            _store_row_stats(Log2RowSum, tl.log2(row_sum), b, h, rows, P)
        else:
            _store_row_stats(Log2RowSum, row_max * exp2_scale + tl.log2(row_sum), b, h, rows, P)


@triton.jit
def query_gradient(
    Q, K, V, Scale, Bias, RelBias, Mask, KeyMask, QSegment, KVSegment, QLength, KVLength,
    Prefix, Offset, Threshold, DropoutScale, RowFactor, RowOffset, ColumnBits, Ranges,
    Output, Log2RowSum, RowMax, DOutput, DResidual,
    DQ, Delta, DScale, DBias, DRelBias, P: tl.constexpr,
):  # fmt: skip
    """Writes one block of dQ, adds to the bias gradients, and stores `Delta` for dK/dV."""
    Q_SHAPE: tl.constexpr = P.q
    K_SHAPE: tl.constexpr = P.k
    V_SHAPE: tl.constexpr = P.v
    O_SHAPE: tl.constexpr = P.output
    b, h, block = _get_program_indices(P.q.heads, P.block_count, True)
    rows = block * P.block_outer + tl.arange(0, P.block_outer)
    q = matrices.load_rows(Q, b, h, rows, Q_SHAPE)
    d_output = matrices.load_rows(DOutput, b, h, rows, O_SHAPE)
    output = matrices.load_rows(Output, b, h, rows, O_SHAPE)
    scale, exp2_scale = logits.load_scale(Scale, b, P)
    mask_args = masking.load_mask_args(
        Mask, QSegment, KVSegment, QLength, KVLength, Prefix, Offset, b, h, P
    )
    row_bits = dropout.load_row_bits(RowFactor, RowOffset, Threshold, b, h, rows, P)
    log2_row_sum = _load_row_stats(Log2RowSum, b, h, rows, P)[:, None]
    row_max = _load_row_stats(RowMax, b, h, rows, P)[:, None] if P.has_bias else 0.0
    # delta = rowsum(output * d_output). The dropout scale is applied last, so it is divided out.
    dropout_scale = dropout.load_scale(DropoutScale, b, P)
    delta = matrices.dot_rows(output, d_output, O_SHAPE)
    if P.has_d_residual:
        delta -= _load_row_stats(DResidual, b, h, rows, P)
    delta /= tl.maximum(dropout_scale, 1.0)
    _store_row_stats(Delta, delta, b, h, rows, P)

    d_q = matrices.make_accumulator(Q_SHAPE, P)
    Ranges = masking.get_ranges_pointer(Ranges, b, h, block, P)
    for range_index in tl.range(masking.load_range_count(Ranges, P), disable_licm=_HOISTING_SPILLS):
        start, full_start, full_end, end = masking.load_range(Ranges, range_index)
        for n in range(start, end):
            columns = n * P.block_inner + tl.arange(0, P.block_inner)
            column_bits = dropout.load_column_bits(ColumnBits, b, h, columns, P)
            kv_head = h // P.group_size
            key_mask = masking.load_key_mask(KeyMask, b, kv_head, columns, full_start, full_end, P)
            k = matrices.load_masked(K, b, kv_head, columns, key_mask, K_SHAPE)
            v = matrices.load_masked(V, b, kv_head, columns, key_mask, V_SHAPE)
            products = matrices.dot_transposed(q, k, K_SHAPE, P)
            d_weights = matrices.dot_transposed(d_output, v, V_SHAPE, P)
            capped = logits.apply_soft_cap(products, scale, P)
            scores = logits.add_biases(capped, Bias, RelBias, b, h, rows, n, P)
            if P.has_leading_partial or P.has_trailing_partial:
                if (n < full_start) | (n >= full_end):
                    scores = masking.apply_attention_mask(scores, mask_args, rows, n, P)
            d_weights = dropout.apply_mask(d_weights, row_bits, column_bits, P)
            weights = logits.compute_weights(scores, row_max, log2_row_sum, exp2_scale, P)
            d_scores = weights * (d_weights - delta[:, None])
            logits.add_bias_gradients(DBias, DRelBias, d_scores * dropout_scale, b, h, block, n, P)
            d_products = logits.backprop_soft_cap(d_scores, capped, P)
            d_q = matrices.accumulate_dot(d_q, d_products, k, K_SHAPE, P)

    if P.needs_d_scale:
        reloaded_q = matrices.load_rows(Q, b, h, rows, Q_SHAPE)
        d_scale = matrices.dot_rows(reloaded_q, d_q, Q_SHAPE) * dropout_scale
        _store_row_stats(DScale, d_scale, b, h, rows, P)
    matrices.store_rows(DQ, matrices.multiply(d_q, dropout_scale * scale), b, h, rows, Q_SHAPE)


@triton.jit
def key_value_gradient(
    Q, K, V, Scale, Bias, RelBias, Mask, KeyMask, QSegment, KVSegment, QLength, KVLength,
    Prefix, Offset, Threshold, DropoutScale, RowFactor, RowOffset, ColumnBits, Ranges,
    Log2RowSum, RowMax, DOutput, Delta, DK, DV, P: tl.constexpr,
):  # fmt: skip
    """Writes one block of dK and dV. Its weights are transposed, with a row for each key."""
    Q_SHAPE: tl.constexpr = P.q
    K_SHAPE: tl.constexpr = P.k
    V_SHAPE: tl.constexpr = P.v
    O_SHAPE: tl.constexpr = P.output
    b, kv_head, block = _get_program_indices(P.k.heads, P.block_count, False)
    columns = block * P.block_outer + tl.arange(0, P.block_outer)
    key_mask = masking.load_key_mask(KeyMask, b, kv_head, columns, 0, 0, P)
    k = matrices.load_masked(K, b, kv_head, columns, key_mask, K_SHAPE)
    v = matrices.load_masked(V, b, kv_head, columns, key_mask, V_SHAPE)
    scale, exp2_scale = logits.load_scale(Scale, b, P)

    d_k, d_v = matrices.make_accumulator(K_SHAPE, P), matrices.make_accumulator(V_SHAPE, P)
    for group_index in range(P.group_size):
        h = kv_head * P.group_size + group_index
        mask_args = masking.load_mask_args(
            Mask, QSegment, KVSegment, QLength, KVLength, Prefix, Offset, b, h, P
        )
        column_bits = dropout.load_column_bits(ColumnBits, b, h, columns, P)
        HeadRanges = masking.get_ranges_pointer(Ranges, b, h, block, P)
        range_count = masking.load_range_count(HeadRanges, P)
        for range_index in tl.range(range_count, disable_licm=_HOISTING_SPILLS):
            bounds = masking.load_range(HeadRanges, range_index)
            # Separate loops for the leading partial, the full and the trailing partial blocks: this
            # kernel has too few registers for the branch that the other kernels use.
            for phase in tl.static_range(
                tl.constexpr(1 - P.has_leading_partial), tl.constexpr(2 + P.has_trailing_partial)
            ):
                for n in range(bounds[phase], bounds[phase + 1]):
                    rows = n * P.block_inner + tl.arange(0, P.block_inner)
                    q = matrices.load_rows(Q, b, h, rows, Q_SHAPE)
                    d_output = matrices.load_rows(DOutput, b, h, rows, O_SHAPE)
                    products = matrices.dot_transposed(k, q, K_SHAPE, P)
                    d_weights = matrices.dot_transposed(v, d_output, V_SHAPE, P)
                    capped = logits.apply_soft_cap(products, scale, P)
                    scores = logits.add_biases(capped, Bias, RelBias, b, h, columns, n, P)
                    if phase != 1:
                        scores = masking.apply_attention_mask(scores, mask_args, columns, n, P)
                    log2_row_sum = _load_row_stats(Log2RowSum, b, h, rows, P)[None, :]
                    row_max = _load_row_stats(RowMax, b, h, rows, P)[None, :] if P.has_bias else 0.0
                    weights = logits.compute_weights(scores, row_max, log2_row_sum, exp2_scale, P)
                    row_bits = dropout.load_row_bits(RowFactor, RowOffset, Threshold, b, h, rows, P)
                    kept = dropout.apply_mask(weights, row_bits, column_bits, P)
                    d_v = matrices.accumulate_dot(d_v, kept, d_output, V_SHAPE, P)
                    delta = _load_row_stats(Delta, b, h, rows, P)[None, :]
                    d_scores = kept * d_weights - weights * delta
                    d_products = logits.backprop_soft_cap(d_scores, capped, P)
                    d_k = matrices.accumulate_dot(d_k, d_products, q, K_SHAPE, P)

    dropout_scale = dropout.load_scale(DropoutScale, b, P)
    d_k = matrices.multiply(d_k, dropout_scale * scale)
    matrices.store_rows(DK, d_k, b, kv_head, columns, K_SHAPE)
    matrices.store_rows(DV, matrices.multiply(d_v, dropout_scale), b, kv_head, columns, V_SHAPE)


@triton.jit
def _get_program_indices(heads: tl.constexpr, blocks: tl.constexpr, reverse: tl.constexpr):
    """Returns this program's batch, head and block index. The longest causal rows start first."""
    index = tl.program_id(0)
    block = blocks - 1 - index % blocks if reverse else index % blocks
    return (index // (blocks * heads)).to(tl.int64), (index // blocks % heads).to(tl.int64), block


@triton.jit
def _store_row_stats(X, values, b, h, rows, P: tl.constexpr):
    tl.store(X + (b * P.q.heads + h) * P.q.length + rows, values, rows < P.q.length)


@triton.jit
def _load_row_stats(X, b, h, rows, P: tl.constexpr):
    """Loads per-row values that another kernel stored, and that have since been padded."""
    return tl.load(X + (b * P.q.heads + h) * P.padded_queries + rows)
