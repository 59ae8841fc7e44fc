"""The `attention_fn` for linen's multi-head attention modules."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from flax.linen.dtypes import promote_dtype
from flax.typing import PrecisionLike
from jax import Array, lax
from jax.typing import DTypeLike

from jaxdrop._attention.api import Implementation
from jaxdrop._core.rate import Rate, Step
from jaxdrop._flax.attention import (
    apply_weight_dropout,
    compute_attention,
    repeat_kv_heads,
    select_rate,
)
from jaxdrop.linen._step import declare_step, get_current_rate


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
    module: nn.Module | None = None,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: Callable[..., Array] | None = None,
    qk_attn_weights_einsum: Callable[..., Array] | None = None,
    attn_weights_value_einsum: Callable[..., Array] | None = None,
    *,
    rate: Rate | None = None,
    step: Step = None,
    implementation: Implementation = None,
) -> Array:
    """`flax.linen.dot_product_attention` on `jaxdrop.attention`.

    linen passes only the arguments that this signature names. The last three are jaxdrop's own,
    to bind with `functools.partial`, and all others are as in Flax.

    Args:
        rate: Replaces `dropout_rate`, and may be a schedule.
        step: Where to read that schedule.
        implementation: As for `jaxdrop.attention`.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> from flax import linen as nn
    >>> layer = nn.MultiHeadAttention(2, dropout_rate=0.1, attention_fn=jaxdrop.linen.attention_fn)
    >>> x = jnp.ones((3, 5, 8))
    >>> layer.init_with_output(jax.random.key(0), x, deterministic=False)[0].shape
    (3, 5, 8)
    """
    rate = select_rate(rate, dropout_rate)
    query, key, value = promote_dtype(query, key, value, dtype=dtype)
    if bool(qk_attn_weights_einsum) != bool(attn_weights_value_einsum):
        raise ValueError(
            "attention_fn: got only one of qk_attn_weights_einsum and "
            "attn_weights_value_einsum. Pass both, or neither."
        )
    # The user's own products make and take the dense weights, and so do complex ones.
    is_dense = qk_attn_weights_einsum or einsum_dot_general or jnp.iscomplexobj(query)
    if is_dense or module is not None:
        weights = nn.dot_product_attention_weights(  # It also sows them.
            query,
            repeat_kv_heads(key, query.shape[-2]),
            bias,
            mask,
            precision=precision,
            module=module,
            force_fp32_for_softmax=force_fp32_for_softmax,
            einsum_dot_general=einsum_dot_general,
            einsum=qk_attn_weights_einsum,
        )
        if is_dense:
            dropped = apply_weight_dropout(
                dropout_rng, weights, rate, broadcast_dropout, deterministic, step
            )
            einsum = attn_weights_value_einsum or functools.partial(
                jnp.einsum, precision=precision, _dot_general=einsum_dot_general or lax.dot_general
            )
            return einsum("...hqk,...khd->...qhd", dropped, repeat_kv_heads(value, query.shape[-2]))
    output = compute_attention(
        dropout_rng,
        query,
        key,
        value,
        rate,
        bias=bias,
        mask=mask,
        broadcast_dropout=broadcast_dropout,
        precision=precision,
        deterministic=deterministic,
        step=step,
        implementation=implementation,
    )
    # The softmax is always in float32. In Flax, forcing that also widens the output.
    is_widened = force_fp32_for_softmax and output.dtype.itemsize < 4
    return output.astype(jnp.float32) if is_widened else output


class AttentionFn(nn.Module):
    """`attention_fn` with a rate of its own. If that is a schedule, `set_step` sets its step.

    Attributes:
        rate: Replaces the attention module's `dropout_rate`, which must be above 0.
        implementation: As for `jaxdrop.attention`.

    >>> import jax, jax.numpy as jnp, jaxdrop, optax
    >>> from flax import linen as nn
    >>> hook = jaxdrop.linen.AttentionFn(optax.linear_schedule(0.0, 0.2, 100))
    >>> layer = nn.MultiHeadAttention(2, dropout_rate=0.1, attention_fn=hook, deterministic=False)
    >>> key, x = jax.random.key(0), jnp.ones((3, 5, 8))
    >>> variables = jaxdrop.linen.set_step(layer.init(key, x), 50)
    >>> layer.apply(variables, x, rngs={"dropout": key}).shape
    (3, 5, 8)
    """

    rate: Rate
    implementation: Implementation = None

    @functools.wraps(attention_fn, assigned=())  # linen reads the signature.
    def __call__(self, *arrays: Any, **options: Any) -> Array:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Returns what `attention_fn` does with these arguments, at the current step's rate."""
        declare_step(self, self.rate)
        is_off = options.get("deterministic") is True
        rate = self.rate if is_off else get_current_rate(self, self.rate)
        return attention_fn(*arrays, rate=rate, implementation=self.implementation, **options)
