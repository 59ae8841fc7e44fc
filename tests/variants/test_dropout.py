"""Tests specific to dropout, keep_mask and apply_mask."""

import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrop
from tests import reference
from tests.helpers import (
    assert_close,
    assert_same,
    get_temp_size_in_bytes,
    make_data,
    make_key,
    to_double_precision,
)
from tests.variants.cases import also_optimized


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_equals_the_numpy_reference(self):
        x = make_data((7, 33))
        output, mask = self.variant(jaxdrop.dropout)(jax.random.PRNGKey(3), x, 0.4)
        expected = reference.draw_reference_mask(make_key(3), x.shape, 0.4)
        chex.assert_type([output, mask], [jnp.float32, bool])
        assert_close(
            (output, mask), (np.where(expected, to_double_precision(x) / 0.6, 0), expected)
        )


def test_scalar_input_is_dropped_or_scaled():
    outputs = {float(jaxdrop.dropout(make_key(seed), 3.0, 0.5).output) for seed in range(16)}
    assert outputs == {0.0, 6.0}


def test_infinite_real_part_does_not_affect_the_imaginary_part():
    x = jnp.full(20, complex(np.inf, 1), jnp.complex64)
    output, mask = jaxdrop.dropout(make_key(), x, 0.5)
    assert_same(output.imag, np.where(mask, 2, 0))


def test_bfloat16_is_unbiased():
    x = jnp.asarray(np.random.default_rng(0).uniform(1, 2, 10**5), jnp.bfloat16)
    output, mask = jaxdrop.dropout(make_key(), x, 0.1)
    assert to_double_precision(output).sum() / to_double_precision(x)[
        mask
    ].sum() * 0.9 == pytest.approx(1, abs=5e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"broadcast_dims": (0, 2)},
        {"broadcast_dims": [-1, 0, 2]},
        {"broadcast_dims": np.array([0, -1])},
        {"broadcast_dims": range(0, 3, 2)},
        {"noise_shape": (1, 40, 1)},
        {"noise_shape": [None, 1]},
        {"noise_shape": np.array([40, 1])},
    ],
)
def test_broadcast_dims_and_noise_shape_forms_are_equivalent(options):
    output, mask = jaxdrop.dropout(make_key(), np.ones((3, 40, 5)), 0.5, **options)
    expected = reference.draw_reference_mask(make_key(), (1, 40, 1), 0.5)
    assert_same((output, mask), (np.broadcast_to(2 * expected, (3, 40, 5)), expected))


def test_lists_and_numpy_arguments_match_jax_arguments():
    expected = jaxdrop.dropout(make_key(), jnp.ones((2, 30)), 0.5, broadcast_dims=(0,))
    numpy_key = np.asarray(jax.random.PRNGKey(0))
    result = jaxdrop.dropout(
        numpy_key, [[1.0] * 30] * 2, np.float16(0.5), broadcast_dims=0, deterministic=np.False_
    )
    assert_same(result, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rate": 10}, r"rate must be in \[0, 1\], got 10\. .* for 10%, pass 0\.1\."),
        ({"rate": 1.00001}, "got 1.00001"),
        ({"rate": 2, "deterministic": True}, "got 2"),
        ({"broadcast_dims": (2,)}, r"broadcast_dims has axis 2.*\(3, 4\).*from -2 to 1"),
        ({"broadcast_dims": (-3,)}, "broadcast_dims has axis -3"),
        ({"broadcast_dims": (0.5,)}, "broadcast_dims must be static integers"),
        ({"noise_shape": (3,)}, r"noise_shape \(3,\) does not fit shape \(3, 4\)"),
        ({"noise_shape": (1, 3, 4)}, "does not fit"),
        ({"noise_shape": (3, 1), "broadcast_dims": 0}, "both broadcast_dims"),
        ({"rescale": True}, "rescale cannot be True.*'train', 'eval', 'none'"),
        ({"x": {"w": 1.0}}, "x must be an array"),
        ({"x": make_key()}, "swapped"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises((TypeError, ValueError), match=f"^dropout: .*{message}"):
        jaxdrop.dropout(**{"key": make_key(), "x": jnp.ones((3, 4)), "rate": 0.1, **options})


@pytest.mark.parametrize("rescale", ["train", "eval", "none"])
@pytest.mark.parametrize("rate", [0, 0.3, 1])
def test_keep_mask_then_apply_mask_equals_dropout(rate, rescale):
    x = make_data((5, 9), jnp.bfloat16)
    mask = jaxdrop.keep_mask(make_key(), [1, 9], rate)
    output = jaxdrop.apply_mask(x, mask[0], rate, rescale=rescale)
    assert_same(
        (output, mask), jaxdrop.dropout(make_key(), x, rate, broadcast_dims=0, rescale=rescale)
    )


def test_apply_mask_on_a_cotangent_is_the_gradient():
    x, cotangent = make_data((50,)), make_data((50,), seed=1)
    _, vjp_fn, mask = jax.vjp(lambda x: jaxdrop.dropout(make_key(), x, 0.3), x, has_aux=True)
    assert_same(vjp_fn(cotangent)[0], jaxdrop.apply_mask(cotangent, mask, 0.3))


def test_mask_functions_reject_invalid_arguments():
    with pytest.raises(TypeError, match="mask must be boolean, got float32"):
        jaxdrop.apply_mask(jnp.ones(3), jnp.ones(3), 0.1)
    with pytest.raises(ValueError, match=r"\(2, 3\) does not fit x of shape \(3,\)"):
        jaxdrop.apply_mask(jnp.ones(3), jnp.ones((2, 3), bool), 0.1)
    with pytest.raises(ValueError, match=r"shape cannot be \(-1, 2\)"):
        jaxdrop.keep_mask(make_key(), (-1, 2), 0.1)


def test_evaluation_exports_with_a_symbolic_batch():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 4"), jnp.float32)
    function = jax.jit(lambda x: jaxdrop.dropout(None, x, 0.5, rescale="eval", deterministic=True))
    output, _ = jax.export.export(function)(x).call(jnp.ones((3, 4)))
    assert_same(output, np.full((3, 4), 0.5))


def test_import_loads_no_optional_library_and_initializes_no_backend():
    program = """
import sys, jax, jaxdrop
assert not {"flax", "matplotlib", "triton", "optax"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 2)  # Raises once a device has started.
assert jaxdrop.mc.predict
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("shared", [(), 0], ids=["elementwise", "shared"])
@also_optimized
def test_a_large_array_keeps_every_special_value_and_drops_it_to_plus_zero(shared):
    """Large float32 arrays take a separate code path, which prevents masked loads."""
    special_values = np.array([np.nan, np.inf, -np.inf, -0.0, 0.0, -3.0, 1e38], np.float32)
    x = np.resize(special_values, (2**10, 2**9))

    def call(x):
        return jaxdrop.dropout(make_key(), x, 0.5, broadcast_dims=shared).output

    def compute_derivatives(x):
        output, vjp_fn = jax.vjp(call, x)
        return output, *vjp_fn(x), jax.vjp(vjp_fn, x)[1]((x,))[0]

    mask = reference.draw_reference_mask(make_key(), (1, 2**9) if shared == 0 else x.shape, 0.5)
    expected = np.where(mask, 2 * x, 0)
    for result in jax.jit(compute_derivatives)(x):
        np.testing.assert_array_equal(result, expected)
        assert (np.signbit(result) == np.signbit(expected))[expected == 0].all()
    assert get_temp_size_in_bytes(compute_derivatives, x) < x.size


@also_optimized
def test_a_large_unscaled_array_keeps_a_signalling_nan():
    x = np.full(2**19, 0x7F9E3779, np.uint32).view(np.float32)
    output, mask = jax.jit(lambda x: jaxdrop.dropout(make_key(), x, 0.3, rescale="none"))(x)
    assert_same(jnp.isnan(output), mask)


@pytest.mark.slow
def test_forward_mode_stores_a_broadcast_mask_unexpanded():
    def call(x):
        return jaxdrop.dropout(make_key(), x, 0.3, broadcast_dims=0).output

    def compute_loss(x):
        for _ in range(6):
            x = call(x) @ weights
        return x.sum()

    x, weights = jnp.ones((2**13, 64)), make_data((64, 64))
    with jaxdrop.forward_mode():
        assert get_temp_size_in_bytes(jax.grad(compute_loss), x) < 2.25 * x.nbytes
