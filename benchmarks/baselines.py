"""Each variant and its baseline, written with `jax.random`: `(key, x, rate) -> output`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax, random

import jaxdrop

SELU_SATURATION = -1.7580993408473766
BLOCK_SIZE = 5

Function = Callable[[Array, Array, Any], Array]


def dropout(key: Array, x: Array, rate: Any, shape: tuple[int, ...] | None = None) -> Array:
    mask = random.bernoulli(key, 1 - rate, x.shape if shape is None else shape)
    return jnp.where(mask, x / (1 - rate), 0).astype(x.dtype)


def alpha_dropout(key: Array, x: Array, rate: Any) -> Array:
    scale = ((1 - rate) * (1 + SELU_SATURATION**2 * rate)) ** -0.5
    masked = jnp.where(random.bernoulli(key, 1 - rate, x.shape), x, SELU_SATURATION)
    return (scale * (masked - rate * SELU_SATURATION)).astype(x.dtype)


def spatial_dropout(key: Array, x: Array, rate: Any) -> Array:
    return dropout(key, x, rate, (len(x), *(1,) * (x.ndim - 2), x.shape[-1]))


def drop_path(key: Array, x: Array, rate: Any) -> Array:
    return dropout(key, x, rate, (len(x), *(1,) * (x.ndim - 1)))


def drop_block(key: Array, x: Array, rate: Any) -> Array:
    window = (1, *(min(BLOCK_SIZE, size) for size in x.shape[1:-1]), 1)
    seed_shape = [size - window_size + 1 for size, window_size in zip(x.shape, window, strict=True)]
    seeds = random.bernoulli(key, rate / BLOCK_SIZE ** (x.ndim - 2), seed_shape)
    padding = [(window_size - 1, window_size - 1) for window_size in window]
    dropped = lax.reduce_window(seeds, False, lax.bitwise_or, window, None, padding)
    return jnp.where(dropped, 0, x / (1 - rate)).astype(x.dtype)


def zoneout(key: Array, x: Array, rate: Any) -> Array:
    return jnp.where(random.bernoulli(key, 1 - rate, x.shape), x, -x)


def token_dropout(key: Array, x: Array, rate: Any) -> Array:
    keep_count = max(1, int((1 - rate) * x.shape[1]))
    indices = jnp.sort(jnp.argsort(random.uniform(key, x.shape[:2]))[:, :keep_count])
    return jnp.take_along_axis(x, jnp.expand_dims(indices, range(2, x.ndim)), 1)


def gaussian_dropout(key: Array, x: Array, rate: Any) -> Array:
    return (x * (1 + (rate / (1 - rate)) ** 0.5 * random.normal(key, x.shape))).astype(x.dtype)


def gaussian_noise(key: Array, x: Array, stddev: Any) -> Array:
    return (x + stddev * random.normal(key, x.shape)).astype(x.dtype)


def concrete_dropout(key: Array, x: Array, rate: Any) -> Array:
    logit = jnp.log(rate / (1 - rate)) + random.logistic(key, x.shape)
    return (x * jax.nn.sigmoid(-10 * logit) / (1 - rate)).astype(x.dtype)


class FunctionPair(NamedTuple):
    jaxdrop_fn: Function
    baseline_fn: Function
    ranks: range = range(1, 6)


def make_output_function(function: Callable[..., Any], **options: Any) -> Function:
    return lambda key, x, rate: function(key, x, rate, **options).output


VARIANT_PAIRS = {
    "dropout": FunctionPair(make_output_function(jaxdrop.dropout), dropout),
    "alpha_dropout": FunctionPair(make_output_function(jaxdrop.alpha_dropout), alpha_dropout),
    "spatial_dropout": FunctionPair(
        make_output_function(jaxdrop.spatial_dropout), spatial_dropout, range(2, 6)
    ),
    "drop_path": FunctionPair(make_output_function(jaxdrop.drop_path), drop_path),
    "drop_block": FunctionPair(
        make_output_function(jaxdrop.drop_block, block_size=BLOCK_SIZE), drop_block, range(3, 6)
    ),
    "zoneout": FunctionPair(lambda key, x, rate: jaxdrop.zoneout(key, x, -x, rate).output, zoneout),
    "token_dropout": FunctionPair(
        make_output_function(jaxdrop.token_dropout), token_dropout, range(2, 6)
    ),
    "gaussian_dropout": FunctionPair(
        make_output_function(jaxdrop.gaussian_dropout), gaussian_dropout
    ),
    "gaussian_noise": FunctionPair(make_output_function(jaxdrop.gaussian_noise), gaussian_noise),
    "concrete_dropout": FunctionPair(
        make_output_function(jaxdrop.concrete_dropout), concrete_dropout
    ),
    "drop_connect": FunctionPair(make_output_function(jaxdrop.drop_connect), dropout, range(2, 6)),
    "weight_noise": FunctionPair(
        make_output_function(jaxdrop.weight_noise), gaussian_noise, range(2, 6)
    ),
}
