"""The attention mask that results from the window, lengths, segments and explicit mask."""

import dataclasses
import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdrop._attention.problem import Operands, Settings, get_used_options, is_symbolic
from jaxdrop._attention.spans import Span, balance_span_size, slice_tree
from jaxdrop._core.axes import get_varying_axes, mark_varying

# A causal mask or a right window always leaves key 0 unmasked, and a prefix masks nothing.
_EMPTY_ROW_OPTIONS = frozenset(
    {"mask", "segment_ids", "bias", "relative_bias", "left", "query_offset"}
    | {"query_seq_lengths", "key_value_seq_lengths"}
)


class Interval(NamedTuple):
    """Positions of queries or of keys, both ends included."""

    first: Any
    last: Any


def any_in_range(settings: Settings, operands: Operands, rows: Interval, columns: Interval) -> Any:
    """Returns whether the window, prefix and lengths leave any of `rows` x `columns` unmasked."""
    if (length := operands.query_seq_lengths) is not None:
        rows = Interval(rows.first, jnp.minimum(rows.last, length - 1))
    return _is_in_range(settings, operands, rows, columns)


def all_in_range(settings: Settings, operands: Operands, rows: Interval, columns: Interval) -> Any:
    """Returns whether they leave all of `rows` x `columns` unmasked. It allows false negatives."""
    rows, columns = Interval(rows.last, rows.first), Interval(columns.last, columns.first)
    return _is_in_range(settings, operands, rows, columns)


def _is_in_range(settings: Settings, operands: Operands, rows: Interval, columns: Interval) -> Any:
    offset = 0 if operands.query_offset is None else operands.query_offset
    conditions = []
    if settings.left is not None:
        conditions.append(rows.first + offset - settings.left <= columns.last)
    if settings.right is not None:
        conditions.append(rows.last + offset + settings.right >= columns.first)
    if conditions and operands.prefix_lengths is not None:
        conditions = [_logical_and(conditions) | (operands.prefix_lengths > columns.first)]
    if operands.query_seq_lengths is not None:
        conditions.append(operands.query_seq_lengths > rows.first)
    if operands.key_value_seq_lengths is not None:
        conditions.append(operands.key_value_seq_lengths > columns.first)
    return _logical_and(conditions)


def compute_tile_mask(settings: Settings, operands: Operands, rows: Span, columns: Span) -> Any:
    """Returns the attention mask of a tile, or True if no element can be masked.

    It broadcasts against (B, H, rows, columns). The overlap with an earlier tile is masked.
    """
    i, j = rows.get_positions(2), columns.get_positions(3)
    conditions = [_is_in_range(settings, operands, Interval(i, i), Interval(j, j))]
    conditions += [rows.is_unique(i), columns.is_unique(j)]
    if operands.mask is not None:
        conditions.append(columns.slice_axis(rows.slice_axis(operands.mask, 2), 3))
    if operands.segment_ids is not None:
        segments = slice_tree(operands.segment_ids, {"t": rows, "s": columns})
        conditions.append(segments.queries == segments.keys)
    return _logical_and(conditions)


def expand_relative_bias(table: Array, row_count: int) -> Array:
    """Expands (B, H, 1, T + S - 1) to (B, H, T, S), where (i, j) is entry `j - i + T - 1`.

    This is the skewing trick: reshaping copies of a row into shorter rows shifts each by one.
    """
    batch, width = table.shape[:2], table.shape[3]
    copies = jnp.pad(table, [(0, 0)] * 3 + [(0, 1)])
    flat = jnp.broadcast_to(copies, (*batch, row_count, width + 1)).reshape(*batch, -1)
    skewed = lax.slice_in_dim(flat, 0, row_count * width, axis=2).reshape(*batch, row_count, width)
    return lax.slice_in_dim(skewed, row_count - 1, width, axis=3)


def compute_key_mask(settings: Settings, operands: Operands, max_elements: int) -> Array | None:
    """Returns which keys any query attends to, broadcastable to (B, K, 1, S), or None for all.

    The other keys may hold any value, as unused cache slots do, and must be treated as zeros. About
    `max_elements` query-key pairs are evaluated at a time.
    """
    heads = operands.q.shape[2]
    mask = _compute_head_key_mask(settings, operands, max_elements)
    if mask is True or mask.shape[1] == 1:
        return None if mask is True else mask
    return mask.reshape(mask.shape[0], -1, heads // operands.k.shape[2], 1, mask.shape[3]).any(2)


def _compute_head_key_mask(settings: Settings, operands: Operands, max_elements: int) -> Any:
    batch, heads, q_len, kv_len = operands.weights_shape
    is_shifted = operands.query_offset is not None or operands.query_seq_lengths is not None
    by_segment = operands.segment_ids is not None and (is_shifted or not settings.shared_segments)
    if operands.mask is None and not operands.has_bias and not by_segment:
        is_static = not is_symbolic(kv_len)
        j = (np if is_static else jnp).arange(kv_len, dtype=np.int32).reshape(1, 1, 1, -1)
        last = jnp.int32(q_len - 1) if is_symbolic(q_len) else q_len - 1
        mask = any_in_range(settings, operands, Interval(0, last), Interval(j, j))
        return True if not isinstance(mask, Array) and np.all(mask) else jnp.asarray(mask)

    def reduce_rows(rows: Span) -> Array:
        tile_mask = compute_tile_mask(settings, operands, rows, Span(0, kv_len, kv_len))
        if operands.bias is not None:
            tile_mask &= rows.slice_axis(operands.bias, 2) != -np.inf
        if operands.relative_bias is not None:  # Padding is the same for all heads.
            table = (operands.relative_bias != -np.inf).any(1, keepdims=True)
            start = q_len - rows.size - rows.start
            table = lax.dynamic_slice_in_dim(table, start, rows.size + kv_len - 1, 3)
            tile_mask &= expand_relative_bias(table, rows.size)
        return jnp.any(tile_mask, 2, keepdims=True)

    all_rows = Span(0, q_len, q_len)
    shape = jax.eval_shape(lambda: reduce_rows(all_rows)).shape
    if is_symbolic(batch, heads, q_len, kv_len):
        mask = reduce_rows(all_rows)
    else:
        size = balance_span_size(q_len, max(max_elements // (shape[0] * shape[1] * shape[3]), 1))
        mask = mark_varying(get_varying_axes(operands.q), jnp.zeros(shape, bool))
        body = lambda index, mask: mask | reduce_rows(Span(index, size, q_len))  # noqa: E731
        count = np.int32(-(-q_len // size))
        mask = (
            reduce_rows(all_rows) if count == 1 else lax.fori_loop(np.int32(0), count, body, mask)
        )
    return mask


def zero_masked_keys(operands: Operands, mask: Array) -> Operands:
    """Returns the operands with zeros in the keys and values where `key_mask` is False."""
    mask = mask.transpose(0, 3, 1, 2)
    k, v = jnp.where(mask, operands.k, 0), jnp.where(mask, operands.v, 0)
    return dataclasses.replace(operands, k=k, v=v)


def may_have_empty_rows(settings: Settings, operands: Operands) -> bool:
    """Returns whether the options allow a fully masked query row."""
    return not _EMPTY_ROW_OPTIONS.isdisjoint(get_used_options(settings, operands))


def _logical_and(conditions: list[Any]) -> Any:
    conditions = [condition for condition in conditions if condition is not True]
    return functools.reduce(operator.and_, conditions) if conditions else True
