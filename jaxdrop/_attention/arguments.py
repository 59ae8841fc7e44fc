"""Validates the arguments of `attention`, and converts them to `Settings` and `Operands`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer

from jaxdrop._attention.backends.table import BACKENDS
from jaxdrop._attention.normalization import MAX_POSITION, to_position
from jaxdrop._attention.precision import check_precision
from jaxdrop._attention.problem import Operands, Segments, Settings, is_symbolic
from jaxdrop._core.arguments import (
    check_array,
    check_choice,
    check_data,
    check_integers,
    check_number,
    check_static_flag,
    describe_value,
)
from jaxdrop._core.axes import broadcasts_to
from jaxdrop._core.noise import get_working_dtype
from jaxdrop._core.rate import check_scalar

NAME = "attention"

_MIN_SCALE, _MAX_SCALE = 1e-30, 1e6
_MAX_SOFT_CAP = 1e20  # A larger cap changes no logit, and its inverse may round to 0.


def check_problem(
    q: Any,
    k: Any,
    v: Any,
    *,
    bias: Any = None,
    mask: Any = None,
    scale: Any = None,
    is_causal: Any = False,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    local_window_size: Any = None,
    segment_ids: Any = None,
    prefix_lengths: Any = None,
    query_offset: Any = None,
    logits_soft_cap: Any = None,
    relative_bias: Any = None,
    return_residual: Any = False,
    precision: Any = None,
    implementation: Any = None,
) -> tuple[Settings, Operands]:
    """Returns the problem without dropout. `normalize_operands` later sets ranks and dtypes."""
    check_choice(NAME, "implementation", implementation, (None, *BACKENDS))
    q, k, v = _check_qkv(q, k, v)
    shape = Operands(q, k, v).weights_shape
    is_causal = check_static_flag(NAME, is_causal, "is_causal")
    if prefix_lengths is not None and not is_causal:
        raise ValueError(
            f"{NAME}: prefix_lengths={describe_value(prefix_lengths)} extends the causal mask, "
            "but is_causal is False. Pass is_causal=True, or leave prefix_lengths out."
        )
    if isinstance(query_offset, int) and query_offset == 0 and relative_bias is None:
        query_offset = None
    if scale is not None:
        q, scale = _normalize_scale(q, check_scalar(NAME, "scale", scale))
    if logits_soft_cap is not None:
        logits_soft_cap = check_number(NAME, "logits_soft_cap", logits_soft_cap, above=0)
        logits_soft_cap = logits_soft_cap if logits_soft_cap <= _MAX_SOFT_CAP else None
    operands = Operands(
        q,
        k,
        v,
        scale=scale,
        bias=_check_bias(bias, shape),
        relative_bias=_check_relative_bias(relative_bias, shape, query_offset is not None),
        mask=_check_mask(mask, shape),
        segment_ids=_check_segments(segment_ids, shape),
        query_seq_lengths=_check_per_example("query_seq_lengths", query_seq_lengths, shape),
        key_value_seq_lengths=_check_per_example(
            "key_value_seq_lengths", key_value_seq_lengths, shape
        ),
        prefix_lengths=_check_per_example("prefix_lengths", prefix_lengths, shape),
        query_offset=_check_per_example("query_offset", query_offset, shape),
    )
    left, right = _check_window(local_window_size, is_causal, operands)
    segments = operands.segment_ids
    settings = Settings(
        precision=check_precision(NAME, precision),
        scale=1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else 1.0,
        left=left,
        right=right,
        logits_soft_cap=logits_soft_cap,
        return_residual=check_static_flag(NAME, return_residual, "return_residual"),
        shared_segments=segments is not None and segments.queries is segments.keys,
        implementation=implementation,
    )
    return settings, operands


def _normalize_scale(q: Array, scale: Any) -> tuple[Array, Any]:
    """Moves the sign and excess magnitude of `scale` into `q`: kernels need a bounded scale > 0."""
    if not isinstance(scale, Tracer) and _MIN_SCALE <= float(scale) <= _MAX_SCALE:
        return q, float(scale)
    scale = jnp.asarray(scale, get_working_dtype(q.dtype))
    excess = jnp.exp2(jnp.ceil(jnp.log2(jnp.maximum(jnp.abs(scale) / _MAX_SCALE, 1))))
    factor = lax.stop_gradient(jnp.where(scale < 0, -excess, excess))
    scale /= factor
    return q * factor.astype(q.dtype), scale + lax.stop_gradient(jnp.maximum(_MIN_SCALE - scale, 0))


def _check_qkv(q: Any, k: Any, v: Any) -> tuple[Array, Array, Array]:
    q, k, v = check_data(NAME, q, "q"), check_data(NAME, k, "k"), check_data(NAME, v, "v")
    if not q.dtype == k.dtype == v.dtype or not jnp.issubdtype(q.dtype, jnp.floating):
        raise TypeError(
            f"{NAME}: q, k and v must have one real dtype, got {q.dtype}, {k.dtype} and "
            f"{v.dtype}. Cast them with astype."
        )
    if not (q.ndim in (3, 4) and q.ndim == k.ndim == v.ndim):
        requirement = "must all have rank 4, or all rank 3 for no batch axis"
    elif q.shape[:-3] != k.shape[:-3]:
        requirement = "must have one batch size"
    elif k.shape[:-1] != v.shape[:-1]:
        requirement = "need k and v to agree in batch, length and heads"
    elif q.shape[-1] != k.shape[-1]:
        requirement = "need q and k to have one head size"
    elif q.shape[-2] % max(k.shape[-2], 1) or k.shape[-2] == 0 < q.shape[-2]:
        requirement = "need q's heads to be a multiple of k's"
    else:
        return q, k, v
    raise ValueError(
        f"{NAME}: q, k and v {requirement}, got {q.shape}, {k.shape} and {v.shape}. "
        "The layout is (batch, length, heads, head size)."
    )


def _check_broadcast(argument: str, x: Any, shape: tuple[int, ...]) -> Array:
    x = check_array(NAME, x, argument)
    if not broadcasts_to(x.shape, shape):
        raise ValueError(
            f"{NAME}: {argument} of shape {x.shape} does not broadcast to (B, H, T, S) = "
            f"{shape}. From the last axis, each size must be 1 or that of the weights."
        )
    return x


def _check_mask(mask: Any, shape: tuple[int, ...]) -> Array | None:
    if mask is None:
        return None
    mask = _check_broadcast("mask", mask, shape)
    is_signed = mask.dtype.kind == "i" and not isinstance(mask, Tracer)
    is_negative = is_signed and _has_negatives(mask)
    if is_negative or jnp.issubdtype(mask.dtype, jnp.inexact):
        actual = f"{mask.dtype} below 0" if is_negative else mask.dtype
        raise TypeError(
            f"{NAME}: mask must be boolean, got {actual}. If it is added to the logits, as 0 "
            "and -inf are, pass it as bias=. If it is 1 where a key is visible and 0 elsewhere, "
            "pass mask != 0."
        )
    return mask


def _has_negatives(x: Array) -> bool:
    with jax.ensure_compile_time_eval():
        return bool((x < 0).any())


def _check_bias(bias: Any, shape: tuple[int, ...]) -> Array | None:
    return None if bias is None else _check_real("bias", _check_broadcast("bias", bias, shape))


def _check_relative_bias(bias: Any, shape: tuple[int, ...], has_offset: bool) -> Array | None:
    if bias is None:
        return None
    bias, (_, heads, q_len, kv_len) = check_array(NAME, bias, "relative_bias"), shape
    size = (kv_len if has_offset else q_len) + kv_len - 1
    if bias.shape not in ((heads, size), (1, size), (size,)):
        length, index = "T + S - 1", "j - i + T - 1"
        if has_offset:
            length, index = "2S - 1", "j - (i + query_offset) + S - 1, as in the full pass"
        raise ValueError(
            f"{NAME}: relative_bias must have shape (H or 1, {length}) = ({heads}, {size}), "
            f"got {bias.shape}. Put the entry for query i and key j at {index}."
        )
    return _check_real("relative_bias", bias)


def _check_real(argument: str, x: Array) -> Array:
    if x.dtype.kind in "bc":
        hint = "Pass booleans that say which keys are visible as mask=."
        raise TypeError(
            f"{NAME}: {argument} is added to the logits and must be real, got {x.dtype}. "
            + (hint if x.dtype == bool else f"Pass {argument}.real.")
        )
    return x


def _is_on_host(values: Any) -> bool:
    return not any(isinstance(x, Array) for x in jax.tree.leaves(values))


def _check_per_example(argument: str, values: Any, shape: tuple[int, ...]) -> Array | None:
    if values is None:
        return None
    if _is_on_host(values):
        values = np.asarray(values)  # JAX would truncate int64 to int32.
        values = to_position(values) if values.dtype.kind in "iu" else values
    values, batch = check_array(NAME, values, argument), shape[0]
    if values.dtype.kind not in "iu" or values.shape not in ((batch,), (1,), ()):
        raise ValueError(
            f"{NAME}: {argument} must be integers of shape ({batch},), "
            f"got {describe_value(values)}. Pass one for each example, or one for all."
        )
    return values


def _check_segments(ids: Any, shape: tuple[int, ...]) -> Segments | None:
    if ids is None:
        return None
    batch, _, q_len, kv_len = shape

    def check_ids(ids: Any, length: int, role: str) -> Array:
        raw_ids, ids = ids, check_array(NAME, ids, "segment_ids")
        is_narrowed = _is_on_host(raw_ids) and ids.dtype.kind in "iu"
        if is_narrowed and np.any(np.asarray(raw_ids).astype(ids.dtype) != raw_ids):
            raise ValueError(
                f"{NAME}: segment_ids must fit {ids.dtype}, got ids up to {np.abs(raw_ids).max()}. "
                "Number the segments from 0, as np.unique(ids, return_inverse=True) does."
            )
        if ids.dtype.kind not in "iu" or ids.shape not in ((batch, length), (1, length), (length,)):
            raise ValueError(
                f"{NAME}: segment_ids must be integers of shape ({batch}, {length}) for the "
                f"{role}, got {describe_value(ids)}. Pass one id for each position, and a pair of "
                "arrays if the queries' ids differ from the keys'."
            )
        return ids

    # A nested list of numbers is one array, unless its shape can only be that of a pair.
    is_pair = isinstance(ids, tuple | list) and len(ids) == 2
    if is_pair and all(isinstance(x, list) for x in (ids, *ids)) and np.ndim(ids[0]) == 1:
        is_pair = batch != 2 or len(ids[0]) != len(ids[1])
    if not is_pair or np.ndim(ids[0]) == 0:
        ids = check_ids(check_ids(ids, q_len, "queries"), kv_len, "keys")
        return Segments(ids, ids)
    pair = check_ids(ids[0], q_len, "queries"), check_ids(ids[1], kv_len, "keys")
    if pair[0].dtype == pair[1].dtype:
        return Segments(*pair)
    with jax.numpy_dtype_promotion("standard"):
        return Segments(*(x.astype(jnp.result_type(*pair)) for x in pair))


def _check_window(window: Any, is_causal: bool, operands: Operands) -> tuple[int | None, ...]:
    """Returns the window's (left, right) sizes, with None for a side that masks no key."""
    left = right = None
    if window is not None:
        sizes = check_integers(NAME, "local_window_size", window)
        if len(sizes) not in (1, 2) or min(sizes) < 0:
            raise ValueError(
                f"{NAME}: local_window_size cannot be {describe_value(window)}. "
                "Pass how many keys are visible on each side: one size, or (left, right)."
            )
        left, right = sizes[0], sizes[-1]

    def simplify_size(size: int | None, length: int) -> int | None:
        is_static = operands.query_offset is None and not is_symbolic(length)
        max_distance = length - 1 if is_static else MAX_POSITION * 2
        return size if size is not None and size < max_distance else None

    _, _, q_len, kv_len = operands.weights_shape
    return simplify_size(left, q_len), simplify_size(0 if is_causal else right, kv_len)
