"""The forward and backward passes as kernel launches: their inputs, configs and outputs."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jaxdrop._attention.backends.triton import launch
from jaxdrop._attention.backends.triton.config import (
    KernelConfig,
    MatrixShape,
    get_input_precision,
    get_strides,
)
from jaxdrop._attention.backends.triton.tiling import Tiling, choose_tiling, split_head_dim
from jaxdrop._attention.block_mask import (
    BlockArray,
    compact_block_ranges,
    compute_block_mask,
    find_block_ranges,
    pad_to_multiple,
    split_axis,
)
from jaxdrop._attention.masking import compute_key_mask, may_have_empty_rows, zero_masked_keys
from jaxdrop._attention.problem import (
    Operands,
    Residuals,
    Results,
    Settings,
    Target,
    get_result_types,
    select_differentiated,
)
from jaxdrop._core.noise import compute_keep_scale, rate_to_threshold

_MAX_BLOCK_SIZE = 128  # Row and column vectors are padded to a multiple, for unmasked loads.
_UNLIMITED_ELEMENTS = 2**62  # A GPU reduces the query-key mask without materializing it.


def run_forward(target: Target, settings: Settings, operands: Operands) -> Residuals:
    types: Residuals = get_result_types(settings, operands)
    outputs = {"Output": types.output, "Log2RowSum": types.log2_row_sum, "RowMax": None}
    outputs |= {"RowMax": types.row_max} if operands.has_bias else {}
    results = _run_kernel("forward", settings, operands, _make_inputs(settings, operands), outputs)
    log2_row_sum, row_max = results["Log2RowSum"], results["RowMax"]
    row_max = jax.tree.map(jnp.zeros_like, log2_row_sum) if row_max is None else row_max
    return Residuals(results["Output"], log2_row_sum, row_max)


def run_backward(
    target: Target, settings: Settings, operands: Operands, saved: Residuals, cotangents: Results
) -> Operands:
    inputs = _make_inputs(settings, operands)
    d_output = _round_to_tf32(settings, cotangents.output)
    if cotangents.residual is not None and (scale := inputs["DropoutScale"]) is not None:
        # The kernels apply this scale last. It is 0 at rate 1, where `DResidual` still counts.
        d_output = jnp.where(scale == 0, 0, d_output)
        inputs["DropoutScale"] = jnp.where(scale == 0, 1, scale)
    log2_row_sum, row_max = saved.log2_row_sum, saved.row_max
    # Without a bias, folding `row_max` into `log2_row_sum` saves a load.
    if not operands.has_bias and log2_row_sum is not None and row_max is not None:
        log2_row_sum, row_max = log2_row_sum + row_max * math.log2(math.e), None
    # An infinite row sum gives out-of-bounds query rows zero weight, however large their bias.
    inputs["Log2RowSum"] = _broadcast_and_pad(log2_row_sum, 2, pad_value=np.inf)
    inputs["RowMax"] = _broadcast_and_pad(row_max, 2)
    inputs |= {"DOutput": d_output, "DResidual": _broadcast_and_pad(cotangents.residual, 2)}
    if may_have_empty_rows(settings, operands):
        # Fully masked rows may hold NaN. Masking their loads in the kernels spills registers.
        for name in ("Q", "DOutput"):
            inputs[name] = jnp.where(saved.is_empty.swapaxes(1, 2), 0, inputs[name])
    requested = select_differentiated(settings, operands)
    outputs = {
        "DQ": operands.q,
        "Delta": saved.log2_row_sum,
        "DScale": None if requested.scale is None else saved.log2_row_sum,
        "DBias": _get_float32_type(requested.bias),
        "DRelBias": _get_float32_type(requested.relative_bias),
    }
    dq_outputs = _run_kernel(
        "query_gradient", settings, operands, inputs | {"Output": saved.output}, outputs
    )
    inputs["Delta"] = _broadcast_and_pad(dq_outputs["Delta"], 2)
    outputs = {"DK": operands.k, "DV": operands.v}
    dkv_outputs = _run_kernel("key_value_gradient", settings, operands, inputs, outputs)

    def cast_gradient(name: str, primal: Array | None) -> Array | None:
        return None if primal is None else dq_outputs[name].astype(primal.dtype)

    d_scale = None
    if requested.scale is not None:
        d_scale = dq_outputs["DScale"].reshape(requested.scale.shape[0], -1)
        d_scale = d_scale.sum(1).reshape(-1, 1, 1, 1)
    return Operands(
        dq_outputs["DQ"],
        dkv_outputs["DK"],
        dkv_outputs["DV"],
        scale=d_scale,
        bias=cast_gradient("DBias", requested.bias),
        relative_bias=cast_gradient("DRelBias", requested.relative_bias),
    )


def _make_inputs(settings: Settings, operands: Operands) -> dict[str, Any]:
    """Returns the arrays that all three kernels take in the same form."""
    _, _, q_len, kv_len = operands.weights_shape
    dropout, segments = operands.dropout, operands.segment_ids
    mask = compute_key_mask(settings, operands, _UNLIMITED_ELEMENTS)
    # With many queries, a zeroed copy of k and v is cheap and saves work in the kernels. With few,
    # the copy would take longer than the kernels, so they mask their loads instead.
    if mask is not None and q_len > _MAX_BLOCK_SIZE:
        operands, mask = zero_masked_keys(operands, mask), None
    return {
        "Q": _round_to_tf32(settings, operands.q),
        "K": _round_to_tf32(settings, operands.k),
        "V": _round_to_tf32(settings, operands.v),
        "Scale": operands.scale,
        "Bias": operands.bias,
        "RelBias": operands.relative_bias,
        "KeyMask": None if mask is None else _broadcast_and_pad(mask.astype(np.int8), 3, kv_len),
        "QSegment": segments and _broadcast_and_pad(segments.queries, 2),
        "KVSegment": segments and _broadcast_and_pad(segments.keys, 3),
        "QLength": operands.query_seq_lengths,
        "KVLength": operands.key_value_seq_lengths,
        "Prefix": operands.prefix_lengths,
        "Offset": operands.query_offset,
        "Threshold": dropout and rate_to_threshold(dropout.rate),
        "DropoutScale": dropout and compute_keep_scale(dropout.rate),
        "RowFactor": dropout and _broadcast_and_pad(dropout.row_factor, 2, q_len),
        "RowOffset": dropout and _broadcast_and_pad(dropout.row_offset, 2, q_len),
        "ColumnBits": dropout and _broadcast_and_pad(dropout.column, 3, kv_len),
    }


def _run_kernel(
    kernel: str,
    settings: Settings,
    operands: Operands,
    inputs: dict[str, Any],
    outputs: dict[str, Any],
) -> dict[str, Any]:
    """Launches a kernel. An output whose type is None is not written, and is returned as None."""
    tiling, is_dkv = choose_tiling(kernel, settings, operands), kernel == "key_value_gradient"
    ranges, mask = _make_block_ranges(settings, operands, tiling, is_dkv), operands.mask
    mask = None if mask is None else _pack_mask_bits(mask if is_dkv else mask.swapaxes(2, 3))
    inputs = inputs | {"Mask": mask, "Ranges": jnp.asarray(ranges)}
    config = _make_config(settings, operands, tiling, is_dkv, ranges, inputs)
    grid_size = operands.q.shape[0] * (config.k if is_dkv else config.q).heads * config.block_count
    types = {
        name: ShapeDtypeStruct((1,), np.float32)
        if x is None
        else ShapeDtypeStruct(x.shape, x.dtype)
        for name, x in outputs.items()
    }
    zeroed_outputs = tuple(name for name in ("DBias", "DRelBias") if outputs.get(name) is not None)
    call = launch.Launch(kernel, config, tiling, grid_size, inputs, types, zeroed_outputs)
    results = launch.launch_kernel(call)
    return {name: None if x is None else results[name] for name, x in outputs.items()}


def _make_block_ranges(
    settings: Settings, operands: Operands, tiling: Tiling, is_dkv: bool
) -> BlockArray:
    """Returns each program's block ranges: one range, or a list from `compact_block_ranges`."""
    kv_len, outer, inner = operands.k.shape[1], tiling.block_outer, tiling.block_inner
    if is_dkv:  # Out-of-bounds keys need no mask here, since they load as zeros.
        blocks = compute_block_mask(settings, operands, inner, outer)
        ranges = find_block_ranges(blocks.nonempty.swapaxes(2, 3), blocks.full.swapaxes(2, 3))
    else:
        nonempty, full = compute_block_mask(settings, operands, outer, inner)
        in_bounds = np.arange(full.shape[3]).reshape(1, 1, 1, -1) < kv_len // inner
        ranges = find_block_ranges(nonempty, full & in_bounds)
    window_and_prefix = settings.left is not None and operands.prefix_lengths is not None
    if not window_and_prefix and operands.mask is None and operands.segment_ids is None:
        return ranges[:, :, :, :1]
    # In the dK/dV kernel each part of a range is a separate loop, so the trailing partial blocks
    # move to the next range.
    return compact_block_ranges(ranges[..., np.array([0, 1, 2, 2])] if is_dkv else ranges)


def _make_config(
    settings: Settings,
    operands: Operands,
    tiling: Tiling,
    is_dkv: bool,
    ranges: BlockArray,
    inputs: dict[str, Any],
) -> KernelConfig:
    q, k, v = operands.q, operands.k, operands.v
    _, heads, q_len, kv_len = operands.weights_shape
    outer, inner = tiling.block_outer, tiling.block_inner
    block_m, block_n = (inner, outer) if is_dkv else (outer, inner)
    has_leading_partial, has_trailing_partial = (
        not isinstance(ranges, np.ndarray) or bool((ranges[..., i] < ranges[..., i + 1]).any())
        for i in (0, 2)
    )
    has_multiple_ranges = ranges.shape[3] > 1
    precision = get_input_precision(settings.precision, q.dtype) or "ieee"
    return KernelConfig(
        is_dkv=is_dkv,
        q=_make_matrix_shape(*q.shape[1:]),
        k=_make_matrix_shape(*k.shape[1:]),
        v=_make_matrix_shape(*v.shape[1:]),
        output=_make_matrix_shape(q_len, heads, v.shape[3]),
        padded_queries=q_len + -q_len % _MAX_BLOCK_SIZE,
        group_size=heads // k.shape[2],
        block_outer=tiling.block_outer,
        block_inner=tiling.block_inner,
        block_count=ranges.shape[2],
        needs_bounds_check=bool(q_len % block_m or kv_len % block_n),
        mask_key_padding=bool(kv_len % block_n) and not is_dkv,
        has_leading_partial=has_leading_partial,
        has_trailing_partial=has_trailing_partial and not (is_dkv and has_multiple_ranges),
        has_multiple_ranges=has_multiple_ranges,
        max_range_count=max(ranges.shape[3] - 1, 1),
        left=settings.left,
        right=settings.right,
        static_scale=settings.scale,
        soft_cap=settings.logits_soft_cap,
        scale_before_exp=operands.has_bias or settings.logits_soft_cap is not None,
        has_bias=operands.has_bias,
        initial_max=float(np.finfo(np.float32).min) if operands.has_bias else -1e30,
        precision=precision,
        approximate_tanh=q.dtype == jnp.bfloat16,
        save_stats=settings.save_stats,
        needs_d_scale="scale" in settings.gradients,
        needs_d_bias="bias" in settings.gradients,
        needs_d_rel_bias="relative_bias" in settings.gradients,
        has_d_residual=inputs.get("DResidual") is not None,
        scale=get_strides(inputs["Scale"]),
        bias=get_strides(inputs["Bias"]),
        rel_bias=get_strides(inputs["RelBias"]),
        mask=get_strides(inputs["Mask"]),
        key_mask=get_strides(inputs["KeyMask"]),
        q_segment=get_strides(inputs["QSegment"]),
        kv_segment=get_strides(inputs["KVSegment"]),
        q_length=get_strides(inputs["QLength"]),
        kv_length=get_strides(inputs["KVLength"]),
        prefix=get_strides(inputs["Prefix"]),
        offset=get_strides(inputs["Offset"]),
        rate=get_strides(inputs["DropoutScale"]),
        row=get_strides(inputs["RowFactor"]),
        column=get_strides(inputs["ColumnBits"]),
        ranges=get_strides(ranges),
    )


def _make_matrix_shape(length: int, heads: int, head_dim: int) -> MatrixShape:
    return MatrixShape(length, heads, head_dim, *split_head_dim(head_dim))


def _get_float32_type(x: Array | None) -> ShapeDtypeStruct | None:
    return None if x is None else ShapeDtypeStruct(x.shape, np.float32)


def _broadcast_and_pad(
    x: Array | None, axis: int, axis_size: int | None = None, pad_value: float = 0
) -> Any:
    """Broadcasts `axis` to `axis_size`, and pads it to a multiple of `_MAX_BLOCK_SIZE`."""
    if x is None:
        return None
    shape = (*x.shape[:axis], axis_size or x.shape[axis], *x.shape[axis + 1 :])
    x = jnp.broadcast_to(x, shape)
    return pad_to_multiple(x, axis, _MAX_BLOCK_SIZE, constant_values=pad_value)


def _pack_mask_bits(mask: Array) -> Array:
    """Packs axis 2 of `mask`, the inner loop's axis, into uint32s. Broadcast axes keep size 1."""
    if mask.shape[2] > 1:
        mask = _broadcast_and_pad(mask, 2)
    if mask.shape[3] > 1:
        mask = _broadcast_and_pad(mask, 3)
    bits = np.uint32(1) << np.arange(32, dtype=np.uint32).reshape(1, 1, 1, 32, 1)
    return jnp.where(split_axis(mask, 2, 32), bits, 0).sum(3, dtype=np.uint32)


def _round_to_tf32(settings: Settings, x: Array) -> Array:
    """Rounds `x` to TF32 if tensor cores would truncate it, which biases it towards zero."""
    is_truncated = get_input_precision(settings.precision, x.dtype) == "tf32"
    return lax.reduce_precision(x, 8, 10) if is_truncated else x
