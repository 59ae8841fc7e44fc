"""Every variant's values, dtypes, rates and flags."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify

from tests.helpers import (
    assert_close,
    assert_same,
    make_data,
    make_key,
    record_compilations,
    to_double_precision,
)
from tests.variants.cases import SHAPE, also_optimized, parametrize_cases


@parametrize_cases()
@also_optimized
def test_output_follows_the_formula(case):
    x = make_data(SHAPE)
    output, noise = case.call(make_key(), x, 0.3)
    assert noise.shape == case.noise_shape
    assert_close(output, case.train(to_double_precision(x), to_double_precision(noise), 0.3))
    assert not np.array_equal(noise, case.call(make_key(1), x, 0.3)[1])


@parametrize_cases()
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_is_within_one_rounding_of_the_formula(case, dtype):
    x = make_data(SHAPE, dtype)
    output, noise = case.call(make_key(), x, 0.1)
    assert output.dtype == dtype
    expected = case.train(to_double_precision(x), to_double_precision(noise), 0.1)
    half_ulp = 2 ** np.floor(np.log2(np.abs(expected) + 1e-30)) * float(jnp.finfo(dtype).eps) / 2
    assert (np.abs(to_double_precision(output) - expected) <= half_ulp + 1e-6).all()


@pytest.mark.slow  # Unoptimized, the two programs contract different multiply-adds.
@parametrize_cases()
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_is_scaled_in_float32_and_rounded_once(case, dtype):
    x = make_data(SHAPE, dtype)
    output, noise = case.call(make_key(), x, 0.1)
    float32_output, float32_noise = case.call(make_key(), x.astype(jnp.float32), 0.1)
    assert output.dtype == dtype
    assert_same((output, noise), (float32_output.astype(dtype), float32_noise))


@parametrize_cases()
def test_double_precision_gets_the_same_noise_and_an_exact_scale(case):
    expected_noise = case.call(make_key(), make_data(SHAPE), 0.1)[1]
    with jax.enable_x64():
        assert_same(case.call(make_key(), make_data(SHAPE), 0.1)[1], expected_noise)
        for dtype in (np.float64, np.complex128):
            x = make_data(SHAPE, dtype)
            output, noise = case.call(make_key(), x, 0.1)
            assert output.dtype == dtype
            assert_close(noise, expected_noise, 1e-5 if case.is_differentiable else 0)
            assert_close(
                output, case.train(to_double_precision(x), to_double_precision(noise), 0.1), 1e-14
            )


@parametrize_cases()
def test_empty_arrays_are_returned_unchanged(case):
    arrays = [np.ones(shape, np.float32) for shape in ((0, *SHAPE[1:]), (*SHAPE[:-1], 0))]
    outputs = jax.jit(lambda k, xs: [case.call(k, x, 0.3)[0] for x in xs])(make_key(), arrays)
    assert_same(outputs, arrays)


@parametrize_cases()
def test_static_traced_and_scheduled_rates_agree(case):
    x = make_data(SHAPE)
    schedule = optax.linear_schedule(0.5, 0.0, 8)
    expected = case.call(make_key(), x, 0.25)
    assert_close(jax.jit(case.call)(make_key(), x, 0.25), expected)
    assert_same(case.call(make_key(), x, schedule, step=4), expected)
    assert_close(
        jax.jit(lambda k, x, t: case.call(k, x, schedule, step=t))(make_key(), x, 4), expected
    )


@parametrize_cases()
def test_evaluation_needs_no_key_and_keeps_the_noise_type(case):
    x = make_data(SHAPE)
    output, noise = case.call(None, x, 0.3, deterministic=True)
    assert_close(output, case.evaluate(to_double_precision(x), 0.3))
    assert_same(noise, np.full(case.noise_shape, case.identity_value))
    assert noise.dtype == case.call(make_key(), x, 0.3)[1].dtype


@parametrize_cases()
def test_a_traced_flag_equals_a_static_one(case):
    x = make_data(SHAPE)
    traced = jax.jit(lambda k, x, flag: case.call(k, x, 0.3, deterministic=flag))
    for flag in (True, False):
        assert_close(traced(make_key(), x, flag), case.call(make_key(), x, 0.3, deterministic=flag))


@parametrize_cases()
def test_evaluation_and_a_static_rate_of_0_emit_no_generator(case):
    def format_jaxpr(rate, **flags):
        return str(
            jax.make_jaxpr(lambda k, x: case.call(k, x, rate, **flags))(
                make_key(), make_data(SHAPE)
            )
        )

    assert "xor" in format_jaxpr(0.3)
    assert "xor" not in format_jaxpr(0.0) + format_jaxpr(0.3, deterministic=True)


@parametrize_cases()
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["static", "traced"])
def test_rate_0_is_the_identity(case, transform):
    x = make_data(SHAPE).at[0, 0, 0, 0].set(jnp.inf)
    for rate in (0.0, -9e-7):
        output, vjp_fn, noise = jax.vjp(
            lambda x, r=rate: transform(case.call)(make_key(), x, r), x, has_aux=True
        )
        assert_same((output, vjp_fn(x)[0]), (x, x))
        assert_same(noise, np.full(case.noise_shape, case.identity_value))


@parametrize_cases(lambda case: case.drops_to_zero)
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["static", "traced"])
def test_rate_1_gives_zeros(case, transform):
    x = jnp.full(SHAPE, jnp.nan)
    for rate in (1.0, 1 + 9e-7):
        output, vjp_fn, mask = jax.vjp(
            lambda x, r=rate: transform(case.call)(make_key(), x, r), x, has_aux=True
        )
        assert_same((output, vjp_fn(x)[0]), (np.zeros(SHAPE),) * 2)
        assert not mask.any()


@parametrize_cases(lambda case: case.drops_to_zero)
@pytest.mark.parametrize("value", [np.nan, np.inf])
@also_optimized
def test_a_dropped_nan_or_infinity_gives_0_in_both_passes(case, value):
    x = jnp.full(SHAPE, value)
    output, vjp_fn, mask = jax.vjp(lambda x: case.call(make_key(), x, 0.5), x, has_aux=True)
    expected = np.where(np.broadcast_to(mask, SHAPE), value, 0)
    np.testing.assert_array_equal(output, expected)
    np.testing.assert_array_equal(vjp_fn(x)[0], expected)


@parametrize_cases()
def test_invalid_rate_raises_if_static_and_gives_nan_if_traced(case):
    x = make_data(SHAPE)
    traced = jax.jit(checkify.checkify(case.call, checkify.nan_checks))
    assert traced(make_key(), x, 0.5)[0].get() is None
    for rate in (-1e-5, np.nan, np.inf):
        with pytest.raises(ValueError, match="must be in"):
            case.call(make_key(), x, rate)
        error, (output, _) = traced(make_key(), x, rate)
        assert "nan generated" in error.get()
        assert np.isnan(output).all()


@parametrize_cases()
def test_a_new_rate_compiles_nothing(case):
    k, x = make_key(), make_data((2, 11, 11, 3))  # No other test compiles this shape.
    with record_compilations() as first:
        case.call(k, x, 0.1)
    with record_compilations() as later:
        for rate in (0.2, np.float32(0.3), np.float64(0.4), np.array(0.5)):
            case.call(k, x, rate)
    assert first and not later


@parametrize_cases()
def test_each_call_consumes_its_key(case):
    def call_twice(k, x):
        return case.call(k, x, 0.3)[0] + case.call(k, x, 0.3)[0]

    with jax.debug_key_reuse(True):
        jax.jit(jax.grad(lambda x, k: case.call(k, x, 0.3)[0].sum())).trace(
            make_data(SHAPE), make_key()
        )
        for function in (call_twice, jax.jit(call_twice).trace):
            with pytest.raises(jax.errors.KeyReuseError):
                function(make_key(), make_data(SHAPE))


@parametrize_cases()
def test_invalid_arguments_are_named_in_the_error(case):
    x = make_data(SHAPE)
    for arguments, options, message in [
        ((None, x, 0.1), {}, "key is None"),
        ((7, x, 0.1), {}, r"seed 7.*jax.random.key\(seed\)"),
        ((jax.random.split(make_key(), 3), x, 0.1), {}, r"batch of shape \(3,\).*vmap"),
        ((jax.random.split(jax.random.PRNGKey(0), 3), x, 0.1), {}, r"batch of shape \(3,\)"),
        ((x, make_key(), 0.1), {}, "swapped"),
        ((make_key(), x.astype(int), 0.1), {}, "int32.*astype"),
        ((make_key(), x, [0.1, 0.2]), {}, "must be a real scalar.*vmap.*jax.random.split"),
        ((make_key(), x, jnp.ones(1)), {}, r"must be a real scalar.*float32\[1\]"),
        ((make_key(), x, True), {}, "must be a real scalar, got True"),
        ((make_key(), x, optax.constant_schedule(0.1)), {}, "schedule.*step="),
        ((make_key(), x, optax.constant_schedule(0.1)), {"step": jnp.arange(2)}, "step must be"),
        ((make_key(), x, 0.1), {"deterministic": "False"}, "deterministic must be one boolean"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            case.call(*arguments, **options)
