"""The reference step: forward and backward through 4 causal pre-norm blocks of width 768."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

import jaxdrop
from benchmarks.attention import DTYPE, RATE, adapt_flax_attention, apply_jaxdrop_attention
from benchmarks.timing import (
    ON_GPU,
    get_temp_size_in_mib,
    make_jitted_call,
    make_random_array,
    print_table,
    time_implementations,
)

SHAPE = (16, 1024, 768) if ON_GPU else (1, 512, 768)
NUM_HEADS = 12


class Blocks(nn.Module):
    """`attend(module, x)` is the attention sublayer; `dropout_class` builds the other dropouts."""

    attend: Callable[[nn.Module, Array], Array]
    dropout_class: Any
    rate: float = RATE

    @nn.compact
    def __call__(self, x: Array) -> Array:
        dense, norm = (functools.partial(layer, dtype=DTYPE) for layer in (nn.Dense, nn.LayerNorm))
        dropout = self.dropout_class(self.rate, deterministic=False)
        for _ in range(4):
            x += dropout(self.attend(self, norm()(x)))
            hidden = dropout(nn.gelu(dense(4 * x.shape[-1])(norm()(x))))
            x += dropout(dense(x.shape[-1])(hidden))
        return jnp.mean(jnp.square(x.astype(jnp.float32)))


def make_direct_sublayer(function: Callable[..., Array]) -> Callable[[nn.Module, Array], Array]:
    def attend(module: nn.Module, x: Array) -> Array:
        dense = functools.partial(nn.Dense, x.shape[-1], dtype=DTYPE)
        q, k, v = (dense()(x).reshape(*x.shape[:2], NUM_HEADS, -1) for _ in "qkv")
        return dense()(function(module.make_rng("dropout"), q, k, v, True).reshape(x.shape))

    return attend


def make_multi_head_sublayer(
    attention_fn: Callable[..., Array],
) -> Callable[[nn.Module, Array], Array]:
    def attend(module: nn.Module, x: Array) -> Array:
        layer = nn.MultiHeadAttention(
            NUM_HEADS, DTYPE, dropout_rate=RATE, attention_fn=attention_fn
        )
        return layer(x, mask=nn.make_causal_mask(x[..., 0]), deterministic=False)

    return attend


def make_step(model: nn.Module) -> tuple[Any, ...]:
    """Returns the step function, followed by its arguments."""
    key, x = jax.random.key(0), make_random_array(SHAPE, DTYPE)
    params = jax.tree.map(
        lambda leaf: 0.03 * make_random_array(leaf.shape), jax.eval_shape(model.init, key, x)
    )
    return (
        jax.value_and_grad(lambda params, key, x: model.apply(params, x, rngs=key)),
        params,
        key,
        x,
    )


def benchmark_transformer() -> None:
    dropout_class = jaxdrop.linen.Dropout
    groups = {
        "attention called directly": {
            "jaxdrop": Blocks(make_direct_sublayer(apply_jaxdrop_attention), dropout_class),
            "Flax": Blocks(
                make_direct_sublayer(
                    adapt_flax_attention(nn.dot_product_attention, broadcast_dropout=False)
                ),
                nn.Dropout,
            ),
            "no dropout": Blocks(
                make_direct_sublayer(functools.partial(apply_jaxdrop_attention, rate=0.0)),
                dropout_class,
                0.0,
            ),
        },
        "nn.MultiHeadAttention": {
            "jaxdrop": Blocks(make_multi_head_sublayer(jaxdrop.linen.attention_fn), dropout_class),
            "Flax": Blocks(make_multi_head_sublayer(nn.dot_product_attention), nn.Dropout),
        },
    }
    steps = {
        label: {name: make_step(model) for name, model in models.items()}
        for label, models in groups.items()
    }
    implementations = {
        label: {name: make_jitted_call(*call) for name, call in row.items()}
        for label, row in steps.items()
    }
    rows = {
        label: time_implementations(row, round_seconds=0.1)
        for label, row in implementations.items()
    }
    print_table(f"Reference step, {SHAPE}, {DTYPE}", rows)
    for label, row in steps.items():
        temp_sizes = ", ".join(
            f"{name} {get_temp_size_in_mib(*call):.0f}" for name, call in row.items()
        )
        print(f"Temporaries in MiB, {label}: {temp_sizes}")
