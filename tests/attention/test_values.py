"""One suite of values and gradients, which every implementation passes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdrop
from tests.attention.reference import (
    ON_GPU,
    assert_close_in_norm,
    attend_reference,
    check_against_reference,
    compute_output_and_gradients,
    make_qkv,
    parametrize_native_backends,
)
from tests.helpers import assert_same, make_data, make_key

RNG = np.random.default_rng(0)
BLOCK_MASK = np.kron(RNG.random((2, 1, 5, 5)) < 0.6, np.ones((64, 64), bool))[..., :300, :300]
IS_VALID = np.arange(300) < np.array([[290], [131]])

# Each entry is (sizes, options). Lengths over 256 span several tiles in every back end.
CASES = {
    "unmasked": ({"queries": 128}, {}),
    "causal": ({"queries": 384, "batch": 1}, {"is_causal": True}),
    "odd": ({"queries": 277, "head_dim": 20, "batch": 1}, {"is_causal": True}),
    "cross": ({"queries": 33, "keys": 601}, {"scale": 0.7}),
    "causal_wide": ({"queries": 70, "keys": 300}, {"is_causal": True}),
    "causal_tall": ({"queries": 300, "keys": 70}, {"is_causal": True}),
    "one_query": ({"queries": 1, "keys": 70}, {"mask": np.arange(70) < 9}),
    "one_key": ({"keys": 1}, {"scale": 0.01}),
    "grouped": ({"heads": 6, "kv_heads": 2}, {"mask": RNG.random((6, 70, 70)) < 0.5}),
    "one_kv_head": ({"heads": 3, "kv_heads": 1}, {"is_causal": True}),
    "window": ({"queries": 500, "batch": 1, "heads": 1}, {"local_window_size": (170, 30)}),
    "causal_window": ({"queries": 300, "batch": 1}, {"local_window_size": 5, "is_causal": True}),
    "empty_window": ({"queries": 300, "keys": 40, "batch": 1}, {"local_window_size": [3, 0]}),
    "lengths": (
        {"queries": 300, "batch": 3, "heads": 1},
        {"query_seq_lengths": [300, 71, 9], "key_value_seq_lengths": np.array([130, 999, 0])},
    ),
    "blocks": ({"queries": 300}, {"mask": BLOCK_MASK}),
    "integer_mask": ({"queries": 384, "batch": 1}, {"mask": np.tri(384, dtype=np.int32)}),
    "masked_keys": ({"queries": 150}, {"mask": RNG.random((2, 1, 1, 150)) < 0.5}),
    "masked_rows": ({}, {"mask": RNG.random((2, 1, 70, 1)) < 0.5}),
    "padded_batch": (
        {"queries": 300},
        {"mask": IS_VALID[:, None, :, None] & IS_VALID[:, None, None]},
    ),
    "empty_example": ({}, {"mask": np.arange(70) < np.reshape([0, 50], (2, 1, 1, 1))}),
    "infinite_bias": ({}, {"bias": np.where(np.tri(70, k=-9), 0, -np.inf)}),
    "all_masked": ({"queries": 300, "batch": 1}, {"mask": False}),
    "broadcast_dropout": ({}, {"broadcast_dims": (0, 1)}),
    "broadcast_rows": ({}, {"broadcast_dims": (2,)}),
    "broadcast_columns": ({}, {"broadcast_dims": (1, 3)}),
    "negative_scale": ({}, {"scale": -0.5, "is_causal": True}),
    "head_dim_40": ({"head_dim": 40, "batch": 1}, {}),
    "head_dim_80": ({"head_dim": 80, "batch": 1}, {"is_causal": True}),
    "head_dim_256": ({"head_dim": 256, "batch": 1}, {"mask": RNG.random((70, 70)) < 0.5}),
}


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16][: 1 + ON_GPU])
@pytest.mark.parametrize("name", CASES)
@parametrize_native_backends
def test_values_and_gradients(implementation, name, dtype):
    sizes, options = CASES[name]
    check_against_reference(implementation, make_qkv(**sizes, dtype=dtype), **options)


@pytest.mark.parametrize(
    ("dtype", "head_dim"), [(jnp.bfloat16, 64), (jnp.float16, 96), (jnp.bfloat16, 128)]
)
@parametrize_native_backends
def test_half_precision(implementation, dtype, head_dim):
    queries = 1024 if ON_GPU else 200
    check_against_reference(
        implementation, make_qkv(1, queries, head_dim=head_dim, dtype=dtype), is_causal=True
    )


@pytest.mark.parametrize("shape", [(2, 2, 150, 150), (2, 150, 150), (2, 1, 1, 150)])
@parametrize_native_backends
def test_bias_and_its_gradient(implementation, shape):
    check_against_reference(
        implementation, make_qkv(queries=150), bias=make_data(shape, seed=3), is_causal=True
    )


def test_a_bias_for_each_row_has_no_gradient(implementation):
    with jax.default_matmul_precision("highest"):  # TF32 rounding would exceed the bound.
        gradient = check_against_reference(
            implementation, make_qkv(1, heads=1), bias=make_data((70, 1))
        )[-1]
    assert np.abs(gradient).max() < 1e-4


@pytest.mark.parametrize("mask_value", [-1e9, np.finfo(np.float32).min])
def test_an_additive_mask_that_covers_whole_rows(implementation, mask_value):
    rows = np.arange(70)[:, None] >= 60
    check_against_reference(
        implementation, make_qkv(), bias=jnp.where(rows | rows.T, np.float32(mask_value), 0)
    )


def test_large_logits_do_not_overflow(implementation):
    q, k, v = make_qkv()
    with jax.default_matmul_precision("highest"):
        check_against_reference(
            implementation, (jnp.round(4 * q), jnp.round(4 * k), v), scale=1.0, is_causal=True
        )


def test_float32_has_no_truncation_bias(implementation):
    q, k, v = make_qkv(queries=256)
    v = 1 + jnp.abs(v)
    output = jaxdrop.attention(make_key(), q, k, v, 0.3, implementation=implementation)
    assert float(output.sum() / attend_reference(make_key(), q, k, v, 0.3).sum()) == pytest.approx(
        1, abs=1e-4
    )


@pytest.mark.parametrize("name", ["lengths", "grouped"])
@parametrize_native_backends
def test_rate_0(implementation, name):
    sizes, options = CASES[name]
    check_against_reference(implementation, make_qkv(**sizes), 0.0, **options)


def test_evaluation_matches_jax_nn():
    arrays = make_qkv(heads=4, kv_heads=2)
    options = {
        "bias": make_data((4, 70, 70)),
        "local_window_size": (9, 4),
        "query_seq_lengths": jnp.array([50, 20]),
        "key_value_seq_lengths": jnp.array([70, 18]),
    }
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        expected = jax.nn.dot_product_attention(*arrays, **options)
    assert_close_in_norm(
        jaxdrop.attention(None, *arrays, 0.5, deterministic=True, **options), expected
    )


def test_traced_rates_and_flags(implementation):
    arrays = make_qkv()

    @jax.jit
    def attend(rate, deterministic=False):
        function = functools.partial(
            jaxdrop.attention,
            make_key(),
            rate=rate,
            deterministic=deterministic,
            implementation=implementation,
        )
        return compute_output_and_gradients(function, *arrays)

    for rate in (0.0, 0.3):
        assert_close_in_norm(
            attend(rate),
            compute_output_and_gradients(
                functools.partial(attend_reference, make_key(), rate=rate), *arrays
            ),
        )
    assert_close_in_norm(attend(0.3, True), attend(0.0))
    assert not any(result.any() for result in attend(1.0))
    assert all(np.isnan(result).all() for result in attend(1.5))


def test_a_schedule_and_no_batch_axis(implementation):
    arrays = make_qkv(batch=1)
    schedule = optax.linear_schedule(0.0, 0.5, 4)
    output = jaxdrop.attention(
        make_key(), *(x[0] for x in arrays), schedule, step=2, implementation=implementation
    )
    assert_close_in_norm(output, attend_reference(make_key(), *arrays, 0.25)[0])


def test_float64_with_a_different_value_dim():
    from jax.test_util import check_grads

    with jax.enable_x64():
        q, k, v = make_qkv(1, 150, dtype=np.float64)
        function = functools.partial(jaxdrop.attention, make_key(), rate=0.3, is_causal=True)
        assert function(q, k, v[..., :5]).shape == (1, 150, 2, 5)
        check_grads(function, (q, k, v[..., :5]), order=2, modes=["rev"], eps=1e-6)


def test_empty_inputs():
    q, k, v = make_qkv()
    assert jaxdrop.attention(make_key(), q[:0], k[:0], v[:0], 0.3).shape == (0, 70, 2, 16)
    assert_same(jaxdrop.attention(make_key(), q, k[:, :0], v[:, :0], 0.3), np.zeros(q.shape))


@pytest.mark.parametrize("rate", [1e-3, 0.1, 0.9])
def test_dropout_is_unbiased(rate):
    x = jnp.ones((4, 512, 4, 1))
    standard_error = np.sqrt(rate / (1 - rate) / (4 * 4 * 512 * 512))
    assert (
        abs(float(jaxdrop.attention(make_key(), x, x, x, rate, precision="highest").mean()) - 1)
        < 5 * standard_error
    )
