"""Shared helpers for the tests of `accelerate`. The reference is always the original function."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxdrop
from jaxdrop._accelerate.draws import draws
from tests.helpers import make_data


def describe_replaced(fn, *args):
    return "; ".join(jaxdrop.acceleration_report(fn, *args).replaced.values())


def describe_unreplaced(fn, *args):
    return "; ".join(jaxdrop.acceleration_report(fn, *args).left.values())


def find_unreplaced_rng_calls(fn, *args):
    """Returns the `jax.random` calls in the jaxpr of `fn` that do not come from jaxdrop."""
    jaxpr = jax.make_jaxpr(lambda: jax.tree.leaves(fn(*args)))().jaxpr
    return [draw.what for draw in draws(jaxpr) if not draw.is_ours]


def compute_output_and_gradients(fn, *arrays):
    """Returns the output, and the gradients for a fixed random cotangent."""

    def run_forward_backward(*arrays):
        output, vjp_fn = jax.vjp(fn, *arrays)
        return output, vjp_fn(make_data(output.shape, output.dtype, 99))

    return jax.jit(run_forward_backward)(*arrays)


def assert_trees_close(actual, expected, tolerance=1e-4):
    """Compares relative to each array's largest element. NaNs must be at the same indices."""
    for actual_leaf, expected_leaf in zip(
        jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True
    ):
        assert (actual_leaf.shape, actual_leaf.dtype) == (expected_leaf.shape, expected_leaf.dtype)
        actual_leaf, expected_leaf = (
            np.asarray(actual_leaf, float),
            np.asarray(expected_leaf, float),
        )
        np.testing.assert_allclose(
            actual_leaf,
            expected_leaf,
            0,
            tolerance * max(np.nan_to_num(abs(expected_leaf)).max(), 1),
        )


def assert_accelerate_preserves_results(fn, *arrays, tolerance=1e-4):
    actual = compute_output_and_gradients(jaxdrop.accelerate(fn), *arrays)
    assert_trees_close(actual, compute_output_and_gradients(fn, *arrays), tolerance)


def apply_dropout(key, x, keep_probability=0.75):
    return jnp.where(jax.random.bernoulli(key, keep_probability, x.shape), x / keep_probability, 0)


def apply_attention(key, x, keep_probability=0.75):
    return apply_dropout(key, jax.nn.softmax(x @ x.mT), keep_probability) @ x
