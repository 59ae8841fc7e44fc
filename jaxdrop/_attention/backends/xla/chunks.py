"""Splits a problem into chunks of examples and heads, and runs a pass on each in turn."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdrop._attention.backends.xla import decoding, passes
from jaxdrop._attention.backends.xla.tile import Chunk
from jaxdrop._attention.backends.xla.tiling import Tiling, choose_tiling, get_tile_elements
from jaxdrop._attention.block_mask import compute_block_mask
from jaxdrop._attention.masking import compute_key_mask, may_have_empty_rows, zero_masked_keys
from jaxdrop._attention.problem import (
    Operands,
    Residuals,
    Results,
    Settings,
    Target,
    get_mesh,
    get_result_types,
    map_with_layout,
    mark_broadcast_axes,
)
from jaxdrop._attention.spans import Span, Spans, add_to_slice, get_slice, set_slice, slice_tree
from jaxdrop._core.axes import get_varying_axes, mark_varying
from jaxdrop._core.jax_compat import jit_with_late_inlining
from jaxdrop._core.noise import get_working_dtype


def run_forward(target: Target, settings: Settings, operands: Operands) -> Residuals:
    if decoding.is_supported(target, settings, operands):
        batch, heads, q_len, kv_len = operands.weights_shape
        chunk = Chunk(target, settings, operands, Tiling(batch, heads, q_len, kv_len))
        return Residuals(decoding.run_forward(chunk).output.astype(operands.q.dtype))
    if target.differentiable and may_have_empty_rows(settings, operands):
        saved = run_forward(
            dataclasses.replace(target, differentiable=False),
            dataclasses.replace(settings, save_stats=True),
            lax.stop_gradient(operands),
        )
        operands = _zero_empty_queries(operands, saved)
    return _run_pass(passes.run_forward, target, settings, operands)


def run_backward(
    target: Target, settings: Settings, operands: Operands, saved: Residuals, cotangents: Results
) -> Operands:
    if target.differentiable:
        operands = _zero_empty_queries(operands, saved)
    gradients = _run_pass(passes.run_backward, target, settings, operands, saved, cotangents)
    if target.device_count == 1 or target.differentiable:
        return gradients
    # XLA gives both operands of a select one sharding, so dK and dV stay sharded along the keys.
    true = lax.optimization_barrier(True)
    k = lax.select(true, gradients.k, operands.k)
    v = lax.select(true, gradients.v, operands.v)
    return dataclasses.replace(gradients, k=k, v=v)


def _zero_empty_queries(operands: Operands, saved: Residuals) -> Operands:
    """Zeroes the queries of fully masked rows, which JAX's derivative of a pass multiplies by 0."""
    return dataclasses.replace(operands, q=jnp.where(saved.is_empty.swapaxes(1, 2), 0, operands.q))


def _run_pass(
    pass_fn: Callable[..., Any], target: Target, settings: Settings, operands: Operands, *rest: Any
) -> Any:
    """Runs a pass. If it has a loop, XLA is asked to optimize it once for all layers of a model.

    A single tile is inlined immediately, so that the two passes can share common subexpressions.
    """
    batch, _, q_len, kv_len = operands.weights_shape
    tiling = choose_tiling(target, settings, operands)
    function = functools.partial(_loop_over_chunks, pass_fn, target, settings, tiling)
    has_loop = tiling != Tiling(batch, operands.k.shape[2], q_len, kv_len)
    if has_loop and target == Target("cpu"):
        function = jit_with_late_inlining(function)
    return function(operands, *rest)


def _loop_over_chunks(
    pass_fn: Callable[..., Any],
    target: Target,
    settings: Settings,
    tiling: Tiling,
    operands: Operands,
    *rest: Any,
) -> Any:
    batch, heads, _, _ = operands.weights_shape
    key_heads = operands.k.shape[2]
    types = get_result_types(settings, operands, *rest)
    if target.device_count > 1:
        operands, rest = _gather_sequences(tiling, operands, rest)
    key_mask = compute_key_mask(settings, operands, 4 * get_tile_elements(target))
    indices, is_needed = _find_nonempty_tiles(target, settings, operands, tiling)

    def run_chunk(spans: Spans) -> Any:
        def slice_chunk(layout: str, x: Array) -> Array:
            return get_slice(mark_broadcast_axes(layout, x.shape), x, spans)

        local = slice_tree(operands, spans)
        if key_mask is not None:
            local = zero_masked_keys(local, local_mask := slice_chunk("bk.s", key_mask))
            has_keys = local_mask.any((1, 3), keepdims=True)
            local = dataclasses.replace(local, q=jnp.where(has_keys, local.q, 0))
        tiles = None if is_needed is None else slice_chunk("bh.", is_needed).any((0, 1))
        chunk = Chunk(target, settings, local, tiling, indices, tiles, is_only_chunk=not spans)
        return pass_fn(chunk, *slice_tree(rest, spans))

    if (tiling.batch_size, tiling.key_heads) == (batch, key_heads):
        return jax.tree.map(lambda x, aval: x.astype(aval.dtype), run_chunk({}), types)
    head_chunks = key_heads // tiling.key_heads

    def body(index: Array, outputs: Any) -> Any:
        spans = {
            "b": Span(index // head_chunks, tiling.batch_size, batch),
            "k": Span(index % head_chunks, tiling.key_heads, key_heads),
            "h": Span(index % head_chunks, heads // head_chunks, heads),
        }
        return map_with_layout(
            lambda layout, x, update: (add_to_slice if is_summed(layout) else set_slice)(
                layout, x, update.astype(x.dtype), spans
            ),
            outputs,
            run_chunk(spans),
        )

    def is_summed(layout: str) -> bool:
        """Returns whether several chunks contribute to each element, as for a broadcast bias."""
        spans_heads = head_chunks > 1 and "h" not in layout and "k" not in layout
        return spans_heads or (tiling.batch_size < batch and "b" not in layout)

    def allocate_output(layout: str, aval: Any) -> Array:
        if is_summed(layout):
            x = jnp.zeros(aval.shape, get_working_dtype(aval.dtype))
        else:
            x = (jnp.zeros if target.differentiable else lax.empty)(aval.shape, aval.dtype)
        return mark_varying(get_varying_axes(operands.q), x)

    count = np.int32(-(-batch // tiling.batch_size) * head_chunks)
    outputs = lax.fori_loop(np.int32(0), count, body, map_with_layout(allocate_output, types))
    return jax.tree.map(lambda x, aval: x.astype(aval.dtype), outputs, types)


def _find_nonempty_tiles(
    target: Target, settings: Settings, operands: Operands, tiling: Tiling
) -> tuple[np.ndarray | None, Array | None]:
    """Returns the statically nonempty tiles, and which of them each example and head needs."""
    _, _, q_len, kv_len = operands.weights_shape
    if (tiling.block_m, tiling.block_n) == (q_len, kv_len):
        return None, None
    nonempty = compute_block_mask(settings, operands, tiling.block_m, tiling.block_n).nonempty
    if operands.query_offset is not None or operands.prefix_lengths is not None:
        settings = dataclasses.replace(settings, left=None, right=None)
    qkv = Operands(operands.q, operands.k, operands.v)
    candidates = compute_block_mask(settings, qkv, tiling.block_m, tiling.block_n).nonempty
    indices = np.argwhere(candidates[0, 0]).astype(np.int32)
    # Reverse mode does not support a loop with a traced trip count.
    is_static = isinstance(nonempty, np.ndarray) or target.differentiable
    return indices, None if is_static else jnp.asarray(nonempty)[:, :, *indices.T]


def _gather_sequences(tiling: Tiling, operands: Operands, rest: Any) -> Any:
    """Makes XLA all-gather each sequence axis that the tile loop slices, once, before the loop."""
    mesh = get_mesh(operands)
    _, _, q_len, kv_len = operands.weights_shape
    tiled_axes = "t" * (tiling.block_m != q_len) + "s" * (tiling.block_n != kv_len)

    def constrain(layout: str, x: Array) -> Array:
        if not mesh.auto_axes or not set(layout) & set(tiled_axes):
            return x
        spec = jax.P(*(None if name in tiled_axes else jax.P.UNCONSTRAINED for name in layout))
        return lax.with_sharding_constraint(x, jax.NamedSharding(mesh, spec))

    return map_with_layout(constrain, (operands, rest))
