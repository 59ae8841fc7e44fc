"""The `attention_fn` for nnx's multi-head attention module."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from flax.nnx.nn.attention import dot_product_attention_weights
from flax.typing import PrecisionLike
from jax import Array
from jax.typing import DTypeLike

from jaxdrop._attention.api import Implementation
from jaxdrop._core.learned_rate import clamp_learned_rate
from jaxdrop._core.rate import Rate, Step
from jaxdrop._flax.attention import (
    apply_weight_dropout,
    compute_attention,
    repeat_kv_heads,
    select_rate,
)
from jaxdrop.nnx._step import RateHolder, get_current_rate


def attention_fn(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
    module: nnx.Module | None = None,
    promote_dtype: Callable[..., Any] = dtypes.promote_dtype,
    is_causal: bool = False,
    *,
    rate: Rate | None = None,
    step: Step = None,
    implementation: Implementation = None,
) -> Array:
    """`flax.nnx.dot_product_attention` on `jaxdrop.attention`.

    The last three arguments are jaxdrop's own, to bind with `functools.partial`, and all others
    are as in Flax.

    Args:
        rate: Replaces `dropout_rate`, and may be a schedule.
        step: Where to read that schedule.
        implementation: As for `jaxdrop.attention`.

    >>> import jax.numpy as jnp, jaxdrop
    >>> from flax import nnx
    >>> layer = nnx.MultiHeadAttention(
    ...     2, 8, dropout_rate=0.1, attention_fn=jaxdrop.nnx.attention_fn, rngs=nnx.Rngs(0)
    ... )
    >>> layer(jnp.ones((3, 5, 8)), deterministic=False, decode=False).shape
    (3, 5, 8)
    """
    query, key, value = promote_dtype((query, key, value), dtype=dtype)
    rate, is_dense = select_rate(rate, dropout_rate), jnp.iscomplexobj(query)
    if is_dense or module is not None:
        weights = dot_product_attention_weights(  # It also sows them.
            query, key, bias, mask, precision=precision, module=module, is_causal=is_causal
        )
        if is_dense:
            dropped = apply_weight_dropout(
                dropout_rng, weights, rate, broadcast_dropout, deterministic, step
            )
            value = repeat_kv_heads(value, query.shape[-2])
            return jnp.einsum("...hqk,...khd->...qhd", dropped, value, precision=precision)
    return compute_attention(
        dropout_rng,
        query,
        key,
        value,
        rate,
        bias=bias,
        mask=mask,
        broadcast_dropout=broadcast_dropout,
        precision=precision,
        is_causal=is_causal,
        deterministic=deterministic,
        step=step,
        implementation=implementation,
    )


class AttentionFn(RateHolder):
    """`attention_fn` with a rate of its own. If that is a schedule, `set_step` sets its step.

    Args:
        rate: Replaces the attention module's `dropout_rate`, which must be above 0.
        implementation: As for `jaxdrop.attention`.

    >>> import jax.numpy as jnp, jaxdrop, optax
    >>> from flax import nnx
    >>> hook = jaxdrop.nnx.AttentionFn(optax.linear_schedule(0.0, 0.2, 100))
    >>> layer = nnx.MultiHeadAttention(2, 8, dropout_rate=0.1, attention_fn=hook, rngs=nnx.Rngs(0))
    >>> jaxdrop.nnx.set_step(layer, 50)
    >>> layer(jnp.ones((3, 5, 8)), deterministic=False, decode=False).shape
    (3, 5, 8)
    """

    def __init__(self, rate: Rate, implementation: Implementation = None) -> None:
        self.rate = rate
        self.implementation: Implementation = implementation

    def __call__(self, *arrays: Any, **options: Any) -> Array:
        is_off = options.get("deterministic") is True
        rate = clamp_learned_rate(self.rate) if is_off else get_current_rate(self, self.rate)
        return attention_fn(*arrays, rate=rate, implementation=self.implementation, **options)
