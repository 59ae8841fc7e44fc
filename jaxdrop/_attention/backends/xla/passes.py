"""Both passes over one chunk, by online softmax. Dao, "FlashAttention-2", 2023."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdrop._attention.backends.xla.tile import Chunk, Tile
from jaxdrop._attention.masking import expand_relative_bias
from jaxdrop._attention.problem import (
    Operands,
    Residuals,
    Results,
    map_with_layout,
    select_differentiated,
)
from jaxdrop._attention.spans import add_to_slice, set_slice, slice_tree

_QUERY_LAYOUT, _KEY_LAYOUT = "..t.", "..s."


def run_forward(chunk: Chunk) -> Residuals:
    def compute_tile(tile: Tile, old_max: Array | None = None) -> tuple[Array, Array, Array]:
        scores = tile.compute_scores(tile.compute_products())
        weights, row_max = exp_scores(scores, old_max)
        output = tile.contract_keys(tile.apply_dropout(weights), tile.slice_keys(chunk.v))
        return output, weights.sum(-1, keepdims=True), row_max

    def accumulate_tile(tile: Tile, state: tuple[Array, ...]) -> tuple[Array, ...]:
        old_output, old_sum, old_max = map(tile.slice_rows, state)
        output, row_sum, row_max = compute_tile(tile, old_max)
        rescale_factor = jnp.exp(old_max - row_max)
        updates = old_output * rescale_factor + output, old_sum * rescale_factor + row_sum, row_max
        return tuple(
            set_slice(_QUERY_LAYOUT, x, update, tile.spans)
            for x, update in zip(state, updates, strict=True)
        )

    if chunk.is_one_tile:
        output, row_sum, row_max = compute_tile(chunk.get_tile())
    else:
        zeros = jnp.zeros((*chunk.q.shape[:3], 1), chunk.dtype)
        output = jnp.zeros((*chunk.q.shape[:3], chunk.v.shape[3]), chunk.dtype)
        state = output, zeros, _init_row_max(zeros)
        output, row_sum, row_max = chunk.fold_tiles(accumulate_tile, state)
    return finalize_output(chunk, output, row_sum, row_max)


def finalize_output(chunk: Chunk, output: Array, row_sum: Array, row_max: Array) -> Residuals:
    """Normalizes the accumulated `output` by `row_sum`, and returns it with the statistics."""
    # The largest weight is 1 here, unless the row is empty.
    is_empty, row_sum = row_sum == 0, jnp.maximum(row_sum, 0.5)
    output = chunk.zero_empty_rows(output * chunk.dropout_scale / row_sum, is_empty).swapaxes(1, 2)
    if not chunk.settings.save_stats:
        return Residuals(output)
    log2_row_sum = jnp.where(is_empty, np.inf, jnp.log2(row_sum))
    return Residuals(output, log2_row_sum, jnp.where(is_empty, 0, row_max))


def run_backward(chunk: Chunk, saved: Residuals, cotangents: Results) -> Operands:
    """Returns the gradients, recomputing each tile's weights and dropout mask."""
    settings, dtype = chunk.settings, chunk.dtype
    q = chunk.zero_empty_rows(chunk.q, saved.is_empty)
    d_output = chunk.zero_empty_rows(chunk.to_bhtd(cotangents.output), saved.is_empty)
    delta = chunk.to_bhtd(saved.output).astype(dtype) * d_output.astype(dtype)
    delta = delta.sum(-1, keepdims=True)
    if cotangents.residual is not None:
        delta -= cotangents.residual
    assert saved.log2_row_sum is not None and saved.row_max is not None
    row_max, log_row_sum = saved.row_max, saved.log2_row_sum * math.log(2)

    def accumulate_gradients(tile: Tile, grads: Operands) -> Operands:
        products, tile_d_output = tile.compute_products(), tile.slice_rows(d_output)
        scores, tile_delta = tile.compute_scores(products), tile.slice_rows(delta)
        if chunk.is_only_chunk and chunk.is_one_tile:
            # These operations equal the forward pass's, so XLA can eliminate the duplicates.
            weights, _ = exp_scores(scores)
            inverse_sum = 1 / jnp.maximum(weights.sum(-1, keepdims=True), 0.5)
            if tile_d_output.dtype == dtype:
                tile_d_output, tile_delta = tile_d_output * inverse_sum, tile_delta * inverse_sum
            else:
                weights *= inverse_sum
        else:
            weights = jnp.exp(scores - tile.slice_rows(row_max) - tile.slice_rows(log_row_sum))
        d_weights = tile.dot_transposed(tile_d_output, tile.slice_keys(chunk.v))
        d_weights = tile.apply_dropout(d_weights) * chunk.dropout_scale
        d_scores = d_products = weights * (d_weights - tile_delta)
        if settings.logits_soft_cap is not None:
            products = chunk.zero_empty_rows(products, tile.slice_rows(saved.is_empty))
            d_products *= 1 - (products * (1 / settings.logits_soft_cap)) ** 2
        d_q = tile.contract_keys(d_products, tile.slice_keys(chunk.k))
        d_k = tile.contract_queries(d_products, tile.slice_rows(q))
        d_v = tile.contract_queries(tile.apply_dropout(weights), tile_d_output)
        biases = Operands(None, None, None, bias=grads.bias, relative_bias=grads.relative_bias)  # pyright: ignore[reportArgumentType]
        biases = map_with_layout(
            lambda layout, d_bias, update: add_to_slice(layout, d_bias, update, tile.spans),
            biases,
            _compute_bias_gradients(tile, slice_tree(biases, tile.spans), d_scores),
        )
        return Operands(
            add_to_slice(_QUERY_LAYOUT, grads.q, d_q, tile.spans),
            add_to_slice(_KEY_LAYOUT, grads.k, d_k, tile.spans),
            add_to_slice(_KEY_LAYOUT, grads.v, d_v, tile.spans),
            bias=biases.bias,
            relative_bias=biases.relative_bias,
        )

    requested = select_differentiated(settings, chunk.operands)
    primals = Operands(
        chunk.q, chunk.k, chunk.v, bias=requested.bias, relative_bias=requested.relative_bias
    )
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, dtype), primals)
    grads = chunk.fold_tiles(accumulate_gradients, zeros)
    d_scale = None
    if requested.scale is not None:
        unscaled_q = chunk.zero_empty_rows(chunk.to_bhtd(chunk.operands.q), saved.is_empty)
        d_scale = _sum_to_shape(requested.scale.shape, grads.q * unscaled_q.astype(dtype))
    return Operands(
        (grads.q * chunk.scale).swapaxes(1, 2),
        (grads.k if chunk.logit_scale is None else grads.k * chunk.logit_scale).swapaxes(1, 2),
        (grads.v * chunk.dropout_scale).swapaxes(1, 2),
        scale=d_scale,
        bias=grads.bias,
        relative_bias=grads.relative_bias,
    )


def exp_scores(scores: Array, old_max: Array | None = None) -> tuple[Array, Array]:
    """Returns `exp(scores - row_max)` and `row_max`, which is at least `old_max`."""
    row_max = scores.max(-1, keepdims=True)
    old_max = _init_row_max(row_max) if old_max is None else old_max
    row_max = lax.stop_gradient(jnp.maximum(old_max, row_max))
    return jnp.exp(scores - row_max), row_max


def _init_row_max(x: Array) -> Array:
    """Returns a finite initial `row_max`, which avoids -inf - -inf in fully masked rows."""
    return jnp.full_like(x, np.finfo(x.dtype).min)


def _compute_bias_gradients(tile: Tile, primals: Operands, d_scores: Array) -> Operands:
    d_bias = None if primals.bias is None else _sum_to_shape(primals.bias.shape, d_scores)
    d_relative = None
    if primals.relative_bias is not None:
        expand = functools.partial(expand_relative_bias, row_count=tile.rows.size)
        expanded, vjp_fn = jax.vjp(expand, primals.relative_bias)
        (d_relative,) = vjp_fn(_sum_to_shape(expanded.shape, d_scores))
    return Operands(primals.q, primals.k, primals.v, bias=d_bias, relative_bias=d_relative)


def _sum_to_shape(shape: tuple[int, ...], x: Array) -> Array:
    return x.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)
