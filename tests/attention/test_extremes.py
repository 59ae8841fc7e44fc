"""Attention on inputs at the limits of their dtypes."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxdrop
from tests.attention.reference import (
    assert_close_in_norm,
    attend_reference,
    compute_output_and_gradients,
    make_qkv,
    poison_padding,
)
from tests.helpers import assert_same, make_key

attend = functools.partial(jaxdrop.attention, make_key(), rate=0.3)


def test_xla_gradient_with_large_logits(tiled):
    q, k, v = make_qkv(1, 200)
    q, k = jnp.round(8 * q), jnp.round(8 * k)  # So that the products are exact.
    functions = (
        functools.partial(attend, implementation=tiled),
        functools.partial(attend_reference, make_key(), rate=0.3),
    )
    actual, expected = (
        compute_output_and_gradients(functools.partial(f, q, k, scale=2.0**19), v)
        for f in functions
    )
    assert_close_in_norm(actual, expected)


@pytest.mark.parametrize("option", ["mask", "bias"])
def test_padding_has_no_effect_on_forward_mode_and_second_derivatives(option):
    is_valid = np.arange(20) < 13
    mask = is_valid[:, None] & is_valid
    options = {option: mask if option == "mask" else np.where(mask, 0, -np.inf)}

    def compute_loss(x, weights):
        return jnp.sum(attend(x, x, x, logits_soft_cap=3.0, **options) * weights)

    @jax.jit
    def compute_derivatives(x, weights):
        with jaxdrop.forward_mode():
            tangent = jax.jvp(lambda x: attend(x, x, x, **options), (x,), (weights,))[1]
            gradient = jax.grad(compute_loss)(x, weights)
        return (
            tangent,
            gradient,
            jax.grad(lambda x: (jax.grad(compute_loss)(x, weights) ** 2).sum())(x),
        )

    arrays = make_qkv(1, 20)[:2]
    padded = (poison_padding(x, is_valid[None, :, None]) for x in arrays)
    assert_same(compute_derivatives(*padded), compute_derivatives(*arrays))


def test_an_infinite_key_does_not_affect_earlier_queries(implementation):
    q, k, v = make_qkv()
    function = functools.partial(attend, is_causal=True, implementation=implementation)
    assert_same(function(q, k.at[:, 7].set(np.inf), v)[:, :7], function(q, k, v)[:, :7])


@pytest.mark.parametrize(
    "options",
    [
        {"key_value_seq_lengths": jnp.full(2, 2**32 - 1, np.uint32)},
        {"key_value_seq_lengths": [sys.maxsize] * 2, "query_seq_lengths": np.uint8(255)},
        {"query_offset": jnp.int32(2**31 - 1), "is_causal": True},
        {"logits_soft_cap": 1e39},
    ],
    ids=["unsigned", "int64", "offset", "cap"],
)
def test_out_of_range_limits_have_no_effect(options):
    assert_close_in_norm(attend(*make_qkv(), **options), attend(*make_qkv()))


def test_segment_ids_that_overflow_int32_raise():
    with pytest.raises(ValueError, match="segment_ids must fit int32"):
        attend(*make_qkv(), segment_ids=np.arange(70) << 32)


def test_a_list_of_two_arrays_is_a_pair_at_any_batch_size():
    pair = np.arange(70) // 9, np.arange(70) // 20
    assert_same(attend(*make_qkv(), segment_ids=list(pair)), attend(*make_qkv(), segment_ids=pair))


def test_an_additive_integer_mask_raises_or_gives_nan():
    additive = np.where(np.tri(70), 0, -10000)
    with pytest.raises(TypeError, match=r"int32 below 0.*bias="):
        attend(*make_qkv(), mask=additive)
    assert np.isnan(jax.jit(attend)(*make_qkv(), mask=additive)[:, :-1]).all()


def test_checkify_finds_an_invalid_traced_rate():
    checked = jax.jit(checkify.checkify(jaxdrop.attention, checkify.nan_checks))
    assert checked(make_key(), *make_qkv(), 0.3)[0].get() is None
    assert "nan generated" in checked(make_key(), *make_qkv(), 1.5)[0].get()


def test_empty_axes():
    q, k, v = make_qkv()
    assert jax.vmap(attend)(q[:0], k[:0], v[:0]).shape == (0, 70, 2, 16)
    assert compute_output_and_gradients(attend, q, k, v[..., :0])[0].shape == (2, 70, 2, 0)
    uniform = jaxdrop.attention(None, q[..., :0], k[..., :0], v, 0.0)
    assert_close_in_norm(uniform, jnp.broadcast_to(v.mean(1, keepdims=True), v.shape))


def test_a_program_traced_in_double_precision_lowers_outside_it():
    with jax.enable_x64():
        traced = jax.jit(attend).trace(*make_qkv(dtype=np.float64))
    assert "f64" in traced.lower().as_text()
