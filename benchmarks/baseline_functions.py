"""The functions that are not variants, and their baselines: `(key, x, rate) -> output`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, random
from jax.scipy.special import entr

import jaxdrop
from benchmarks import baselines
from benchmarks.baselines import FunctionPair

NUM_HEADS, NUM_SAMPLES = 4, 48


def make_token_ids(x: Array) -> Array:
    return (x * 100).astype(jnp.int32)


def word_dropout(key: Array, token_ids: Array, rate: Any) -> Array:
    return jnp.where(random.bernoulli(key, 1 - rate, token_ids.shape), token_ids, 0)


def attention(key: Array, x: Array, rate: Any) -> Array:
    logits = jnp.einsum("...thd,...shd->...hts", x, x) / x.shape[-1] ** 0.5
    return jnp.einsum(
        "...hts,...shd->...thd", baselines.dropout(key, jax.nn.softmax(logits), rate), x
    )


def apply_residual_branch(x: Array) -> Array:
    """A residual branch without parameters, which processes each example independently."""
    return jnp.tanh(jnp.tanh(x @ x.mT / x.shape[-1]) @ x)


def concrete_regularizer(weights: Array, rate: Any) -> Array:
    squared_norm = jnp.sum(weights.astype(jnp.float32) ** 2)
    return 0.01 * squared_norm / (1 - rate) - 0.1 * weights.shape[-2] * (
        entr(rate) + entr(1 - rate)
    )


def predict(key: Array, sample_fn: Any) -> tuple[Array, Array]:
    samples = jax.vmap(sample_fn)(random.split(key, NUM_SAMPLES)).astype(jnp.float32)
    return samples.mean(0), samples.var(0)


def classify(key: Array, sample_fn: Any) -> tuple[Array, Array, Array]:
    probabilities = jax.nn.softmax(
        jax.vmap(sample_fn)(random.split(key, NUM_SAMPLES)).astype(jnp.float32)
    )
    mean = probabilities.mean(0)
    entropy = entr(mean).sum(-1)
    return mean, entropy, entropy - entr(probabilities).sum(-1).mean(0)


def make_monte_carlo_function(summarize: Any, *options: Any) -> baselines.Function:
    """Returns a function that applies `summarize` to a small model with baseline dropout."""

    def function(key: Array, x: Array, rate: Any) -> Any:
        return summarize(key, lambda key: baselines.dropout(key, x[:, 0], rate) @ x[0].T, *options)

    return function


def split_heads(x: Array) -> Array:
    return x.reshape(*x.shape[:2], NUM_HEADS, -1)


def get_attention_mask_shape(x: Array) -> tuple[int, ...]:
    return (len(x), NUM_HEADS, x.shape[1], x.shape[1])


ARRAY_PAIRS = {
    "apply_mask": FunctionPair(
        lambda key, x, rate: jaxdrop.apply_mask(x, x > -1.3, rate),
        lambda key, x, rate: jnp.where(x > -1.3, x / (1 - rate), 0).astype(x.dtype),
    ),
    "concrete_regularizer": FunctionPair(
        lambda key, x, rate: jaxdrop.concrete_regularizer(
            x, rate, weight_scale=0.01, dropout_scale=0.1, num_inputs=x.shape[-2]
        ),
        lambda key, x, rate: concrete_regularizer(x, rate),
        range(2, 6),
    ),
    "keep_mask": FunctionPair(
        lambda key, x, rate: jaxdrop.keep_mask(key, x.shape, rate),
        lambda key, x, rate: random.bernoulli(key, 1 - rate, x.shape),
    ),
    "word_dropout": FunctionPair(
        lambda key, x, rate: (
            jaxdrop.word_dropout(key, make_token_ids(x), rate, replacement=0).output
        ),
        lambda key, x, rate: word_dropout(key, make_token_ids(x), rate),
    ),
}

SEQUENCE_PAIRS = {
    "attention": FunctionPair(
        lambda key, x, rate: jaxdrop.attention(key, *[split_heads(x)] * 3, rate),
        lambda key, x, rate: attention(key, split_heads(x), rate),
    ),
    "attention_keep_mask": FunctionPair(
        lambda key, x, rate: jaxdrop.attention_keep_mask(key, get_attention_mask_shape(x), rate),
        lambda key, x, rate: random.bernoulli(key, 1 - rate, get_attention_mask_shape(x)),
    ),
    "stochastic_depth": FunctionPair(
        lambda key, x, rate: jaxdrop.stochastic_depth(key, apply_residual_branch, x, rate).output,
        lambda key, x, rate: x + baselines.drop_path(key, apply_residual_branch(x), rate),
    ),
    "mc.predict": FunctionPair(
        make_monte_carlo_function(jaxdrop.mc.predict, NUM_SAMPLES),
        make_monte_carlo_function(predict),
    ),
    "mc.classify": FunctionPair(
        make_monte_carlo_function(jaxdrop.mc.classify, NUM_SAMPLES),
        make_monte_carlo_function(classify),
    ),
}
