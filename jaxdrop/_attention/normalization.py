"""Converts validated arguments to the ranks and dtypes that `Operands` specifies, under jit."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdrop._attention.problem import Operands, Segments
from jaxdrop._core.axes import make_grid_like
from jaxdrop._core.noise import get_working_dtype

MAX_POSITION = 2**29  # Positions are int32s, to which a window and an offset are added.


def normalize_operands(operands: Operands) -> Operands:
    """Returns the operands from `check_problem` with the ranks and dtypes that passes expect."""

    def to_4d(x: Any, axes: tuple[int, ...] = (0, 1, 2, 3), dtype: Any = None) -> Any:
        """Expands `x` to rank 4, with its axes at the last `x.ndim` indices in `axes`."""
        if x is None:
            return None
        x = jnp.asarray(x, dtype)
        source_axes = axes[len(axes) - x.ndim :]
        return jnp.expand_dims(x, [axis for axis in range(4) if axis not in source_axes])

    def get_cast_dtype(x: Array | None) -> Any:
        is_float = x is None or jnp.issubdtype(x.dtype, jnp.floating)
        return None if is_float else dtype

    dtype, segments = get_working_dtype(operands.q.dtype), operands.segment_ids
    names = "query_seq_lengths", "key_value_seq_lengths", "prefix_lengths", "query_offset"
    per_example = {name: to_4d(to_position(getattr(operands, name)), (0,)) for name in names}
    q, mask = to_4d(operands.q), to_4d(operands.mask)
    if mask is not None and mask.dtype.kind == "i":  # A traced mask cannot be validated.
        q = jnp.where((mask < 0).any((1, 2, 3), keepdims=True), np.nan, q)
    relative_bias = to_4d(operands.relative_bias, (1, 3), get_cast_dtype(operands.relative_bias))
    if relative_bias is not None and (offset := per_example["query_offset"]) is not None:
        relative_bias = _slice_relative_bias(relative_bias, offset, q)
    return dataclasses.replace(
        operands,
        q=q,
        k=to_4d(operands.k),
        v=to_4d(operands.v),
        scale=to_4d(operands.scale, dtype=dtype),
        bias=to_4d(operands.bias, dtype=get_cast_dtype(operands.bias)),
        relative_bias=relative_bias,
        mask=to_4d(mask, dtype=bool),
        segment_ids=segments
        and Segments(to_4d(segments.queries, (0, 2)), to_4d(segments.keys, (0, 3))),
        **per_example,
    )


def _slice_relative_bias(table: Array, offset: Array, q: Array) -> Array:
    """Returns the T + S - 1 entries that each example's queries use, from a table of 2S - 1.

    A distance that is outside the table gives NaN, which has no effect where its key is masked.
    """
    q_len, kv_len = q.shape[1], (table.shape[3] + 1) // 2
    shape = offset.shape[0], table.shape[1], 1, q_len + kv_len - 1

    def gather_entries(table: Array, offset: Array) -> Array:
        indices = lax.broadcasted_iota(np.int32, (1, 1, 1, shape[3]), 3) - offset
        indices += jnp.int32(kv_len - q_len)
        table = table.astype(get_working_dtype(table.dtype))  # Its gradient is a sum over examples.
        return jnp.take_along_axis(table, indices, 3, mode="fill", wrap_negative_indices=False)

    meshes = (jax.typeof(x).sharding.mesh for x in (table, offset))
    if (mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None)) is None:
        return gather_entries(table, offset)
    # JAX cannot infer a gather's explicit sharding. The result follows q's batch and heads.
    sharding = make_grid_like(q.swapaxes(1, 2)[..., :1], shape).sharding
    sharding = sharding or jax.NamedSharding(mesh, jax.P())
    gather = jax.sharding.auto_axes(gather_entries, axes=mesh.explicit_axes, out_sharding=sharding)
    # A partly manual `shard_map` cannot return this gather's residuals.
    return jax.checkpoint(gather)(table, offset)


def to_position(x: Any) -> Any:
    """Casts integers to int32, clipped to `MAX_POSITION`, which exceeds any sequence length."""
    if x is None:
        return None
    limits = np.iinfo(x.dtype)
    return x.clip(max(limits.min, -MAX_POSITION), min(limits.max, MAX_POSITION)).astype(np.int32)
