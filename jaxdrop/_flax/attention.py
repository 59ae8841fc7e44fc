"""What the linen and nnx `attention_fn`s share: Flax's conventions, mapped to `attention`."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdrop._attention.api import attention
from jaxdrop._attention.dropout_mask import attention_keep_mask
from jaxdrop._core.arguments import Flag, check_flag, check_key, check_single_array, describe_value
from jaxdrop._core.axes import check_key_varies
from jaxdrop._core.noise import get_working_dtype
from jaxdrop._core.rate import Rate, Step, is_zero, resolve_rate
from jaxdrop._variants.dropout import apply_mask

_NAME = "attention_fn"


def select_rate(rate: Rate | None, dropout_rate: Any) -> Rate:
    """Returns the rate that was given to the hook, or else the attention module's."""
    if rate is None:
        return dropout_rate
    if isinstance(dropout_rate, float | int) and dropout_rate == 0:
        raise ValueError(
            f"attention_fn: got rate={describe_value(rate)}, "
            "but at dropout_rate=0 Flax passes no key "
            "and never trains. Give the attention module any dropout_rate above 0, for rate "
            "to replace."
        )
    return rate


def compute_attention(
    key: Array | None,
    q: Array,
    k: Array,
    v: Array,
    rate: Rate,
    *,
    bias: Array | None,
    mask: Array | None,
    broadcast_dropout: bool,
    is_causal: bool = False,
    **options: Any,
) -> Array:
    """Calls `attention` as Flax would: with any number of batch axes, and any dtype of mask."""
    bias, mask = check_single_array(_NAME, bias, "bias"), check_single_array(_NAME, mask, "mask")
    batch = jnp.broadcast_shapes(*(np.shape(x)[:-3] for x in (q, bias, mask) if x is not None))
    q, k, v = (jnp.broadcast_to(x, batch + x.shape[-3:]) for x in (q, k, v))
    q, k, v, bias, mask = (_flatten_batch_axes(x, batch) for x in (q, k, v, bias, mask))
    mask = None if mask is None else jnp.asarray(mask, bool)
    bias = bias.astype(q.dtype) if bias is not None and bias.dtype == bool else bias
    options |= {"is_causal": is_causal, "broadcast_dims": (0, 1) if broadcast_dropout else ()}
    output = attention(key, q, k, v, rate, bias=bias, mask=mask, **options)
    if mask is not None and v.shape[1] != 0:
        output = _fill_fully_masked_rows(bool(is_causal), output, v, mask, bias)
    return output.reshape(*batch, *output.shape[1:])


@functools.partial(jax.jit, static_argnums=0)
def _fill_fully_masked_rows(
    is_causal: bool, output: Array, v: Array, mask: Array, bias: Array | None
) -> Array:
    """Gives a fully masked query the mean of all the values, as Flax's finite masking does."""
    mask = jax.lax.broadcast_to_rank(mask, 4)
    if bias is not None and jnp.issubdtype(bias.dtype, jnp.floating):
        # Flax masks a key with the lowest float, so a bias at or below it also masks the key.
        mask &= ~(jax.lax.broadcast_to_rank(bias, 4) <= float(jnp.finfo(v.dtype).min))
    has_visible_key = mask.any(3)
    if is_causal:
        has_visible_key &= mask.argmax(3) <= jnp.arange(output.shape[1])[None, None]
    mean = v.mean(1, get_working_dtype(v.dtype), keepdims=True)
    mean = jnp.where(jnp.isfinite(mean), mean, 0)  # A cache's unused slots may hold anything.
    mean = repeat_kv_heads(mean.astype(v.dtype), output.shape[2])
    return jnp.where(has_visible_key.swapaxes(1, 2)[..., None], output, mean)


def repeat_kv_heads(x: Array, num_heads: int) -> Array:
    """Repeats each head of keys or values for the query heads that share it."""
    *leading_shape, num_kv_heads, head_dim = x.shape
    if num_kv_heads == num_heads:
        return x
    return jnp.broadcast_to(
        x[..., None, :], (*leading_shape, num_kv_heads, num_heads // num_kv_heads, head_dim)
    ).reshape(*leading_shape, num_heads, head_dim)


def apply_weight_dropout(
    key: Array | None,
    weights: Array,
    rate: Rate,
    broadcast_dropout: bool,
    deterministic: Flag,
    step: Step,
) -> Array:
    """Applies the dropout of `compute_attention` to weights that are already built."""
    resolved = resolve_rate(_NAME, rate, step, check_flag(_NAME, deterministic))
    if is_zero(resolved):
        return weights
    key = check_key(_NAME, key)
    check_key_varies(_NAME, key, weights)
    *batch, num_heads, queries, keys = weights.shape
    if broadcast_dropout:
        batch, num_heads = [], 1
    mask = attention_keep_mask(key, (math.prod(batch), num_heads, queries, keys), resolved)
    return apply_mask(weights, mask.reshape(*batch, num_heads, queries, keys), resolved)


def _flatten_batch_axes(x: Any, batch: tuple[int, ...]) -> Any:
    """Merges the axes before the last three, keeping them shared if all of them are."""
    if x is None:
        return None
    x = jnp.asarray(x)
    if len(batch) == 1:
        return x
    leading, inner = x.shape[:-3], x.shape[-3:]
    if math.prod(leading) == 1:
        return x.reshape((1,) * (4 - len(inner)) + inner)
    return jnp.broadcast_to(x, (*batch, *inner)).reshape(math.prod(batch), *inner)
