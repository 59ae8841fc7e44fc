"""Attention in random patterns is fused, and keeps its values, gradients and dropout."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrop
from tests.accelerate.attention_patterns import KEEP_PROBABILITY, AttentionPattern
from tests.accelerate.checks import (
    assert_trees_close,
    compute_output_and_gradients,
    describe_replaced,
)
from tests.helpers import make_key

pytestmark = pytest.mark.usefixtures("disable_size_thresholds")

# Set this to a count, or to "first:last", for a longer search.
SEEDS = range(*map(int, os.environ.get("JAXDROP_PATTERN_SEEDS", "16").split(":")))


def make_attention_function(pattern):
    return lambda key, *other_inputs: pattern(
        functools.partial(jax.random.bernoulli, key), *other_inputs
    )


@pytest.mark.parametrize("seed", range(100))
def test_pattern_is_matched(seed):
    pattern = AttentionPattern(seed)
    expected = "attention" if pattern.broadcast_axes is None else "attention with dropout"
    arguments = make_key(), pattern.make_mask_input(), *pattern.make_inputs()
    assert describe_replaced(make_attention_function(pattern), *arguments) == expected, pattern


@pytest.mark.parametrize("seed", SEEDS)
def test_fused_pattern_matches_original(seed):
    pattern = AttentionPattern(seed)
    mask_input, (q, k, v, *other_inputs) = pattern.make_mask_input(), pattern.make_inputs()

    @jax.jit
    def run_accelerated(*arrays):
        accelerated = jax.jit(jaxdrop.accelerate(make_attention_function(pattern)))
        return compute_output_and_gradients(
            functools.partial(accelerated, make_key(seed), mask_input), *arrays
        )

    # With identity values, the output equals the weights after dropout, which reveals the mask.
    identity = jnp.broadcast_to(jnp.eye(v.shape[1])[None, :, None], v.shape)
    weights = np.einsum(
        f"btkgs->{pattern.layout}", run_accelerated(q * 0, k, identity, *other_inputs)[0]
    )
    axes = tuple(map(pattern.layout.index, pattern.broadcast_axes or ""))
    keep_mask = (weights != 0).any(axes, keepdims=True)

    def run_reference(*arrays):
        return pattern(
            lambda probability, _: jnp.asarray(keep_mask == (probability == KEEP_PROBABILITY)),
            mask_input,
            *arrays,
        )

    assert_trees_close(
        run_accelerated(q, k, v, *other_inputs),
        compute_output_and_gradients(run_reference, q, k, v, *other_inputs),
    )
