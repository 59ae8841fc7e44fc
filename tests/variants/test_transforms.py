"""Every variant under JAX's transforms, and the memory of its backward pass."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxdrop
from tests import reference
from tests.helpers import (
    PRNG_IMPLEMENTATIONS,
    assert_close,
    assert_same,
    get_temp_size_in_bytes,
    make_data,
    make_key,
    to_double_precision,
)
from tests.variants.cases import SHAPE, also_optimized, parametrize_cases


def make_loss(case):
    return lambda x, k, rate=0.3: jnp.sum(jnp.sin(case.call(k, x, rate)[0]))


@parametrize_cases()
def test_first_and_second_reverse_derivatives_in_double_precision(case):
    @jax.jit
    def differentiate(k, x, cotangent):
        _, vjp_fn, noise = jax.vjp(lambda x: case.call(k, x, 0.3), x, has_aux=True)
        (gradient,), second_vjp_fn = jax.vjp(vjp_fn, cotangent)
        return gradient, *second_vjp_fn((x,)), noise

    with jax.enable_x64():
        for dtype in (np.float64, np.complex128):
            x, cotangent = make_data(SHAPE, dtype), make_data(SHAPE, dtype, seed=1)
            *results, noise = differentiate(make_key(), x, cotangent)
            slope = case.compute_slope(to_double_precision(noise), 0.3)
            tolerance = 1e-5 if case.is_differentiable else 1e-12  # Noise is drawn in float32.
            assert_close(
                results,
                [slope * to_double_precision(cotangent), slope * to_double_precision(x)],
                tolerance,
            )


@parametrize_cases(lambda case: not case.is_differentiable)
def test_rate_has_zero_gradient(case):
    assert jax.jit(jax.grad(make_loss(case), argnums=2))(make_data(SHAPE), make_key(), 0.3) == 0


@parametrize_cases(lambda case: case.is_differentiable)
def test_the_rate_has_a_gradient_also_at_0(case):
    with jax.enable_x64():
        x = make_data(SHAPE, np.float64)
        k, direction = make_key(), to_double_precision(make_data(SHAPE, np.float64, seed=1))
        differentiate_along_line = jax.value_and_grad(
            lambda t: make_loss(case)(x + t * direction, k, 0.3 + t)
        )
        differentiate = jax.jit(
            jax.value_and_grad(lambda t: differentiate_along_line(t)[::-1], has_aux=True)
        )
        (first, _), second = differentiate(0.0)
        above, below = (np.array(differentiate(t)[0]) for t in (1e-6, -1e-6))
        assert_close(np.array([second, first]), (above - below) / 2e-6, 1e-5)
    x = make_data(SHAPE)
    normal = 2 * (to_double_precision(case.call(make_key(), x, 0.5)[1]) - case.identity_value)
    expected = np.sum(
        np.cos(to_double_precision(x)) * case.derivative_at_zero(to_double_precision(x), normal)
    )
    assert_close(jax.jit(jax.grad(make_loss(case), argnums=2))(x, make_key(), 0.0), expected, 1e-4)


def test_the_gradient_through_custom_root_needs_forward_mode():
    def compute_root_sum(weight):
        def compute_residual(z):
            return weight * jaxdrop.dropout(make_key(), z, 0.5).output + 1 - z

        def solve(linear, y):
            return y / linear(jnp.ones(20))

        def find_root(function, z):
            return -function(z) / (function(z + 1) - function(z))

        return lax.custom_root(compute_residual, jnp.zeros(20), find_root, solve).sum()

    with pytest.raises(TypeError, match="can't apply forward-mode autodiff"):
        jax.grad(compute_root_sum)(0.25)
    with jaxdrop.forward_mode():
        gradient = jax.jit(jax.grad(compute_root_sum))(0.25)
    # A kept element's root is 1 / (1 - 2 weight).
    assert_close(gradient, 8 * reference.draw_reference_mask(make_key(), (20,), 0.5).sum())


@parametrize_cases()
def test_hessian_matches_the_reference(case):
    x, direction = make_data(SHAPE), make_data(SHAPE, seed=1)
    noise = to_double_precision(case.call(make_key(), x, 0.3)[1])
    output, slope = (
        case.train(to_double_precision(x), noise, 0.3),
        case.compute_slope(noise, 0.3) * to_double_precision(direction),
    )
    second = jax.jit(jax.hessian(lambda t, k: make_loss(case)(x + t * direction, k)))(
        0.0, make_key()
    )
    assert_close(second, -np.sum(np.sin(output) * slope**2), 1e-3)


@parametrize_cases()
def test_forward_mode_gives_the_same_values_through_a_traced_jit(case):
    function = jax.jit(lambda x: make_loss(case)(x, make_key()))
    x, direction = make_data(SHAPE), make_data(SHAPE, seed=1)
    value, gradient = case.compute_loss_and_gradient(make_key(), x, 0.3)
    jax.eval_shape(jax.grad(function), x)  # Caches a trace that has the custom_vjp.
    with jaxdrop.forward_mode():
        result = jax.jvp(function, (x,), (direction,))
    assert_close(result, (value, np.vdot(gradient, direction)), 1e-4)
    with pytest.raises(TypeError, match="custom_vjp"):
        jax.jvp(function, (x,), (direction,))


@parametrize_cases()
def test_vmap_and_scan_equal_a_loop(case):
    function = jax.value_and_grad(make_loss(case))
    xs, keys, rates = make_data((3, *SHAPE)), jax.random.split(make_key(), 3), [0.0, 0.2, 0.6]
    arguments = xs, keys, np.float32(rates)
    looped = map(case.compute_loss_and_gradient, keys, xs, rates)
    expected = jax.tree.map(lambda *xs: np.stack(xs), *looped)
    assert_close(jax.jit(jax.vmap(function))(*arguments), expected, 1e-4)

    def scanned(xs, *rest):
        return lax.map(lambda arguments: make_loss(case)(*arguments), (xs, *rest)).sum()

    assert_close(jax.jit(jax.grad(scanned))(*arguments), expected[1], 1e-5)


@pytest.mark.parametrize("kind", PRNG_IMPLEMENTATIONS)
def test_vmap_over_keys_alone_is_exact_for_every_generator(kind):
    def compute_sum(x, keys):
        outputs, masks = jax.vmap(lambda k: jaxdrop.dropout(k, x, 0.5))(keys)
        return outputs.sum(), masks

    keys = jax.random.split(jax.random.key(0, impl=kind), 3)
    expected = np.stack([reference.draw_reference_mask(k, (50,), 0.5) for k in keys])
    results = jax.jit(jax.grad(compute_sum, has_aux=True))(make_data((50,)), keys)
    assert_same(results, (2 * expected.sum(0), expected))


@parametrize_cases()
def test_gradient_under_checkpoint_matches_the_reference(case):
    x = make_data(SHAPE)
    gradient = jax.jit(jax.grad(jax.checkpoint(make_loss(case))))(x, make_key(), 0.3)
    assert_close(gradient, case.compute_loss_and_gradient(make_key(), x, 0.3)[1], 1e-5)


@parametrize_cases()
def test_residuals_have_at_most_8_elements(case):
    _, vjp_fn = jax.vjp(lambda x: case.call(make_key(), x, 0.3)[0], make_data(SHAPE))
    assert sum(leaf.size for leaf in jax.tree.leaves(vjp_fn)) <= 8


@parametrize_cases()
@pytest.mark.slow
def test_compiled_temporaries_do_not_grow_with_the_number_of_layers(case):
    x, weights = make_data((16, 16, 16, 64)), make_data((64, 64))

    def measure_memory(depth):
        def network(x, keys):
            for k in keys:
                x = case.call(k, x @ weights, 0.3)[0]
            return jnp.sum(x * x)

        return get_temp_size_in_bytes(jax.grad(network), x, jax.random.split(make_key(), depth))

    # A mask takes one byte per element. XLA's CPU scheduler ignores barriers, so it may compute
    # DropBlock's masks, the only ones that are materialized, long before they are used.
    masks = 5 if case.name == "block" and jax.default_backend() == "cpu" else 1
    assert measure_memory(6) - measure_memory(2) < masks * x.size


@also_optimized
def test_scanned_layers_store_no_mask_unless_in_forward_mode():
    x, keys = make_data((16, 16, 16, 16)), jax.random.split(make_key(), 32)

    def network(x):
        return jnp.sum(
            lax.scan(lambda x, k: (jaxdrop.dropout(k, x, 0.1)[0], None), x, keys)[0] ** 2
        )

    assert get_temp_size_in_bytes(jax.grad(network), x) < 3 * x.nbytes
    hoisted = [v.aval for eqn in jax.make_jaxpr(jax.grad(network))(x).eqns for v in eqn.outvars]
    assert not [aval for aval in hoisted if (aval.shape, aval.dtype) == (x.shape, np.uint32)]
    with jaxdrop.forward_mode():
        assert get_temp_size_in_bytes(jax.grad(network), x) >= len(keys) * x.size


@parametrize_cases()
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_lowers_for_accelerators_without_64_bit_integers(case, platform):
    traced = jax.jit(jax.value_and_grad(make_loss(case))).trace(
        make_data(SHAPE, jnp.bfloat16), make_key(), 0.3
    )
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "stablehlo.xor" in text
    assert "ui64" not in text
