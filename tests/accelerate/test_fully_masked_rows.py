"""Rows that a mask or a bias fully masks keep their values and gradients, in every dtype."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import softmax

from jaxdrop import accelerate
from tests.accelerate.checks import (
    apply_dropout,
    assert_accelerate_preserves_results,
    assert_trees_close,
    compute_output_and_gradients,
    describe_replaced,
    describe_unreplaced,
)
from tests.helpers import make_cpu_mesh, make_data, make_key

pytestmark = [pytest.mark.usefixtures("disable_size_thresholds"), pytest.mark.lenient]

SEQUENCE_LENGTH = 8
Q, K, V = (0.6 * make_data((SEQUENCE_LENGTH, SEQUENCE_LENGTH), seed=i) for i in range(3))
CAUSAL_MASK, PADDING_MASK = (
    np.tri(SEQUENCE_LENGTH, dtype=bool),
    np.arange(SEQUENCE_LENGTH)[None] >= 3,
)
FLOAT32_MIN = float(np.finfo(np.float32).min)


def make_additive_mask(attention_mask, mask_value, dtype=jnp.float32):
    return jnp.where(attention_mask, 0, mask_value).astype(dtype)


def assert_fused_exactly(fn, *arrays, tolerance=1e-4):
    assert "attention" in describe_replaced(fn, *arrays)
    assert_accelerate_preserves_results(fn, *arrays, tolerance=tolerance)


@pytest.mark.parametrize(("dtype", "mask_value"), [(jnp.float16, -6e4), (jnp.bfloat16, -1e4)])
def test_half_precision_bias_absorbs_logits_of_fully_masked_row(dtype, mask_value):
    arrays = (
        *(x.astype(dtype) for x in (Q, K, V)),
        make_additive_mask(CAUSAL_MASK & PADDING_MASK, mask_value, dtype),
    )
    assert_fused_exactly(lambda q, k, v, bias: softmax(q @ k.T + bias) @ v, *arrays, tolerance=0.03)


def test_bias_added_in_wider_dtype_preserves_logits():
    def fn(q, k, v, bias):
        logits = (q @ k.T + v).astype(bias.dtype) + bias
        return softmax(logits).astype(v.dtype) @ v

    arrays = (
        *(x.astype(jnp.bfloat16) for x in (Q, K, V)),
        make_additive_mask(CAUSAL_MASK & PADDING_MASK, -1e4),
    )
    assert_fused_exactly(fn, *arrays, tolerance=0.03)


def test_mask_added_in_float64_preserves_logits():
    def fn(q, k, v):
        logits = (q @ k.T).astype(np.float64) + make_additive_mask(
            CAUSAL_MASK & PADDING_MASK, -1e9, np.float64
        )
        return softmax(logits).astype(v.dtype) @ v

    with jax.enable_x64():
        assert_fused_exactly(fn, Q, K, V)


def attend_with_bias_then_mask(
    q, k, v, bias, mask_value=-1e9, transform_weights=lambda weights: weights
):
    return transform_weights(softmax(jnp.where(CAUSAL_MASK, q @ k.mT + bias, mask_value))) @ v


def attend_with_mask_then_bias(q, k, v, bias):
    return softmax(jnp.where(CAUSAL_MASK, 3 * jnp.tanh(q @ k.T), FLOAT32_MIN) + bias) @ v


@pytest.mark.parametrize(
    ("fn", "mask_value"),
    [
        (attend_with_bias_then_mask, -1e9),
        (attend_with_bias_then_mask, -2.0),
        (attend_with_mask_then_bias, FLOAT32_MIN),
    ],
)
def test_bias_may_equal_mask_value(fn, mask_value):
    assert_fused_exactly(fn, Q, K, V, make_additive_mask(PADDING_MASK, mask_value))


def test_row_tied_with_mask_value_with_dropout():
    def attend_with_dropout(*arrays):
        return attend_with_bias_then_mask(
            *arrays, transform_weights=lambda weights: apply_dropout(make_key(), weights, 0.5)
        )

    bias, accelerated = (
        make_additive_mask(PADDING_MASK, -1e9),
        jax.jit(accelerate(attend_with_dropout)),
    )
    keep_mask = accelerated(Q, K, jnp.eye(SEQUENCE_LENGTH), bias) != 0
    expected = compute_output_and_gradients(
        lambda *xs: attend_with_bias_then_mask(*xs, transform_weights=lambda w: w * keep_mask * 2),
        Q,
        K,
        V,
        bias,
    )
    assert_trees_close(compute_output_and_gradients(accelerated, Q, K, V, bias), expected)


@pytest.mark.parametrize("transform_name", ["vmap", "shard_map"])
def test_row_tied_with_mask_value_in_some_examples(transform_name):
    def run_mapped(fn):
        mapped = jax.vmap(fn, (None, None, None, 0))
        if transform_name == "shard_map":
            specs = jax.P(), jax.P(), jax.P(), jax.P("a")
            mapped = jax.shard_map(
                mapped, mesh=make_cpu_mesh("Auto"), in_specs=specs, out_specs=jax.P("a")
            )
        biases = jnp.stack(
            [make_additive_mask(PADDING_MASK, mask_value) for mask_value in (0.0, -1.0, -2.0, -1e9)]
        )
        return compute_output_and_gradients(mapped, Q, K, V, biases)

    assert_trees_close(
        run_mapped(accelerate(attend_with_bias_then_mask)), run_mapped(attend_with_bias_then_mask)
    )


def test_mask_value_too_small_to_absorb_logits_is_not_fused_with_bias():
    bias = make_additive_mask(PADDING_MASK, -1e6)
    assert "may also reach" in describe_unreplaced(
        lambda *xs: attend_with_bias_then_mask(*xs, -1e6), Q, K, V, bias
    )
    assert "may tie" in describe_unreplaced(
        lambda *xs: attend_with_bias_then_mask(
            *xs, make_additive_mask(PADDING_MASK, 1 - 1e6), -1e6
        ),
        Q,
        K,
        V,
    )


def test_infinite_bias_on_all_unmasked_keys_gives_nan():
    def fn(bias):
        return softmax(Q @ K.T + bias, where=np.tri(SEQUENCE_LENGTH, k=-1, dtype=bool)) @ V

    bias = make_additive_mask(PADDING_MASK, -np.inf)
    assert describe_replaced(fn, bias) and np.isnan(fn(bias)[1]).all() and not fn(bias)[0].any()
    assert_trees_close(jax.jit(accelerate(fn))(bias), fn(bias))


def test_traced_scale_does_not_overflow_float16_queries():
    def fn(q, k, v, scale):
        logits = jnp.dot(q, k.T, preferred_element_type=np.float32) * scale
        return softmax(logits).astype(v.dtype) @ v

    arrays = *(x.astype(np.float16) for x in (Q * 300, K / 3000, V)), jnp.float32(1000)
    assert describe_replaced(fn, *arrays)
    assert_trees_close(jax.jit(accelerate(fn))(*arrays), fn(*arrays), 0.03)


def test_report_treats_arguments_as_traced():
    def fn(mask_value):
        return softmax(jnp.where(CAUSAL_MASK, Q @ K.T, mask_value)) @ V

    for mask_value in (
        jnp.float32(-1e9),
        np.full((SEQUENCE_LENGTH, SEQUENCE_LENGTH), -1e9, np.float32),
    ):
        assert "not a known number" in describe_unreplaced(fn, mask_value)
