"""Dropout's overhead in full training steps, where XLA may fuse a mask into several kernels."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from jax import Array

import jaxdrop
from benchmarks.timing import (
    ON_GPU,
    make_jitted_call,
    make_random_array,
    print_table,
    time_implementations,
)

DTYPE = "bfloat16" if ON_GPU else "float32"
BATCH_MULTIPLIER = 32 if ON_GPU else 1


class Model(nn.Module):
    dropout_class: Any
    rate: float

    def apply_dropout(self, x: Array) -> Array:
        return self.dropout_class(self.rate, deterministic=False)(x)


class MLP(Model):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        for _ in range(3):
            x = self.apply_dropout(nn.relu(nn.Dense(1000, dtype=DTYPE)(x)))
        return nn.Dense(10, dtype=DTYPE)(x)


class ConvNet(Model):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        for features in (32, 48, 96):
            x = self.apply_dropout(nn.relu(nn.Conv(features, (3, 3), dtype=DTYPE)(x)))
            x = nn.avg_pool(x, (2, 2), (2, 2))
        return nn.Dense(10, dtype=DTYPE)(x.mean((1, 2)))


class LSTM(Model):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        for _ in range(2):
            x = self.apply_dropout(nn.RNN(nn.OptimizedLSTMCell(200, dtype=DTYPE))(x))
        return nn.Dense(10, dtype=DTYPE)(x)


class Transformer(Model):
    """Without attention dropout, which the `transformer` suite covers."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for _ in range(2):
            x += self.apply_dropout(nn.MultiHeadAttention(6, DTYPE)(nn.LayerNorm(dtype=DTYPE)(x)))
            hidden = self.apply_dropout(
                nn.gelu(nn.Dense(1536, dtype=DTYPE)(nn.LayerNorm(dtype=DTYPE)(x)))
            )
            x += self.apply_dropout(nn.Dense(384, dtype=DTYPE)(hidden))
        return x


INPUT_SHAPES = {
    MLP: (500, 784),
    ConvNet: (30, 32, 32, 3),
    LSTM: (50, 35, 200),
    Transformer: (6, 100, 384),
}


def make_training_step(model: nn.Module, shape: tuple[int, ...]) -> Any:
    key, x, optimizer = (
        jax.random.key(0),
        make_random_array((BATCH_MULTIPLIER * shape[0], *shape[1:]), DTYPE),
        optax.sgd(0.01),
    )
    params = jax.tree.map(
        lambda leaf: 0.03 * make_random_array(leaf.shape), jax.eval_shape(model.init, key, x)
    )

    def train_step(params: Any, key: Array, x: Array) -> Any:
        gradient = jax.grad(lambda p: jnp.mean(model.apply(p, x, rngs=key) ** 2))(params)
        return optax.apply_updates(params, optimizer.update(gradient, optimizer.init(params))[0])

    return make_jitted_call(train_step, params, key, x)


def benchmark_training_steps() -> None:
    layers = {
        "jaxdrop": (jaxdrop.linen.Dropout, 0.1),
        "no dropout": (nn.Dropout, 0.0),
        "Flax": (nn.Dropout, 0.1),
    }
    rows = {
        model.__name__: {
            name: make_training_step(model(*layer), shape) for name, layer in layers.items()
        }
        for model, shape in INPUT_SHAPES.items()
    }
    print_table(
        f"Training steps, {DTYPE}",
        {name: time_implementations(row, 15, 0.05) for name, row in rows.items()},
    )
