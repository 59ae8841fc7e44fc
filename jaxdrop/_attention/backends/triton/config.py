"""The compile-time configuration of a kernel."""

import dataclasses
import math
from typing import Any

import numpy as np
from jax import lax

from jaxdrop._attention.precision import is_native
from jaxdrop._attention.problem import Precision


@dataclasses.dataclass(frozen=True)
class Strides:
    """An array's strides in elements, with 0 on its broadcast axes."""

    batch: int
    head: int
    row: int
    column: int


@dataclasses.dataclass(frozen=True)
class MatrixShape:
    """The shape of one example of q, k, v or the output."""

    length: int
    heads: int
    head_dim: int
    block_d: int  # `block_d + block_d_tail` covers `head_dim`: see `split_head_dim`.
    block_d_tail: int


@dataclasses.dataclass(frozen=True)
class KernelConfig:
    """A kernel's compile-time argument, `P`. Strides of None mark an absent array."""

    is_dkv: bool  # Whether a program's outer block is of keys, as in the dK/dV kernel.
    q: MatrixShape
    k: MatrixShape
    v: MatrixShape
    output: MatrixShape
    padded_queries: int
    group_size: int  # Query heads for each key head.
    block_outer: int
    block_inner: int
    block_count: int  # The number of programs for each head.
    needs_bounds_check: bool  # Whether a tile can extend past the last query or key.
    mask_key_padding: bool  # Whether out-of-bounds keys must be masked.
    has_leading_partial: bool  # Whether a block range can start with partly masked blocks.
    has_trailing_partial: bool
    has_multiple_ranges: bool  # Whether a program can have more than one block range.
    max_range_count: int
    left: int | None
    right: int | None
    static_scale: float
    soft_cap: float | None
    scale_before_exp: bool  # Whether logits are scaled after the matmul, or only inside exp2.
    has_bias: bool
    initial_max: float  # The initial value of `row_max`.
    precision: str
    approximate_tanh: bool  # Whether the matmul's rounding error exceeds that of `tanh.approx`.
    save_stats: bool
    needs_d_scale: bool
    needs_d_bias: bool
    needs_d_rel_bias: bool
    has_d_residual: bool
    scale: Strides | None
    bias: Strides | None
    rel_bias: Strides | None
    mask: Strides | None
    key_mask: Strides | None
    q_segment: Strides | None
    kv_segment: Strides | None
    q_length: Strides | None
    kv_length: Strides | None
    prefix: Strides | None
    offset: Strides | None
    rate: Strides | None
    row: Strides | None
    column: Strides | None
    ranges: Strides


def get_strides(x: Any) -> Any:
    """Returns the `Strides` of an array, or None for None."""
    if x is None:
        return None
    return Strides(*(math.prod(x.shape[i + 1 :]) * (x.shape[i] > 1) for i in range(4)))


def get_input_precision(precision: Precision, dtype: Any) -> str | None:
    """Returns Triton's `input_precision` that matches XLA's on a GPU, or None if there is none."""
    if dtype == np.float32:
        is_fast = isinstance(precision, tuple) and lax.Precision.HIGHEST not in precision
        if is_fast or precision is lax.DotAlgorithmPreset.TF32_TF32_F32:
            return "tf32"
    return "ieee" if is_native(precision, dtype) else None
