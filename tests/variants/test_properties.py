"""Random shapes, dtypes, axes, rates, keys and nested transforms, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from scipy import special

import jaxdrop
from tests import reference
from tests.helpers import (
    PRNG_IMPLEMENTATIONS,
    assert_close,
    assert_same,
    make_data,
    to_double_precision,
)
from tests.variants.cases import CASES, compute_alpha_output

KEYS = st.builds(
    jax.random.key, st.integers(0, 2**31 - 1), impl=st.sampled_from(PRNG_IMPLEMENTATIONS)
)
RATES = st.floats(0, 0.96875, width=32, allow_subnormal=False)
TOLERANCES = {"float32": 2e-5, "complex64": 2e-5, "float16": 1e-3, "bfloat16": 8e-3}
DTYPES = st.sampled_from(list(TOLERANCES))


def stack_twice(x):
    return jnp.stack([x, x])


def take_second(tree):
    return jax.tree.map(lambda x: x[1], tree)


# Each transform preserves the result of a function of (key, x, rate).
TRANSFORMS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "vmap": lambda f: lambda *args: take_second(jax.vmap(f)(*map(stack_twice, args))),
    "vmap_x": lambda f: lambda k, x, r: take_second(jax.vmap(lambda x: f(k, x, r))(stack_twice(x))),
    "scan": lambda f: lambda k, x, r: take_second(lax.map(lambda x: f(k, x, r), stack_twice(x))),
    "cond": lambda f: lambda k, x, r: lax.cond(r > 0.5, f, f, k, x, r),
    "vjp": lambda f: lambda k, x, r: jax.vjp(lambda x: f(k, x, r), x, has_aux=True)[::2],
}
NESTINGS = st.lists(st.sampled_from(list(TRANSFORMS)), max_size=3)


def apply_transforms(names, function):
    function = (lambda f: lambda *args: tuple(f(*args)))(function)
    for name in names:
        function = TRANSFORMS[name](function)
    return function


def split_sign_and_tail(bits):
    signed = bits.astype(np.uint32).view(np.int32) + 0.5
    return np.sign(signed), np.abs(signed) / 2**32


def compute_normal(bits):
    sign, tail = split_sign_and_tail(bits)
    return -sign * special.ndtri(tail)


def compute_soft_mask(bits, rate):
    sign, tail = split_sign_and_tail(bits)
    return special.expit(-10 * (special.logit(rate) - sign * special.logit(tail)))


# For each function with broadcast_dims: its noise from the generator's bits, then its output.
FORMULAS = {
    "dropout": (reference.threshold_bits, lambda x, mask, rate: x * mask / (1 - rate)),
    "alpha_dropout": (reference.threshold_bits, compute_alpha_output),
    "gaussian_dropout": (
        lambda bits, r: 1 + (r / (1 - r)) ** 0.5 * compute_normal(bits),
        lambda x, n, r: x * n,
    ),
    "gaussian_noise": (lambda bits, stddev: stddev * compute_normal(bits), lambda x, n, r: x + n),
    "concrete_dropout": (compute_soft_mask, lambda x, mask, rate: x * mask / (1 - rate)),
}


@pytest.mark.parametrize("example_count", [25, pytest.param(60, marks=pytest.mark.slow)])
def test_noise_and_output_match_the_numpy_reference(example_count):
    examples = given(st.data(), st.sampled_from(list(FORMULAS)), KEYS, DTYPES, RATES, NESTINGS)
    settings(max_examples=example_count)(examples(check_noise_and_output))()


def check_noise_and_output(source, name, key, dtype, rate, nesting):
    shape = tuple(source.draw(st.lists(st.integers(0, 7), max_size=5)))
    axes = (
        source.draw(st.lists(st.integers(-len(shape), len(shape) - 1), max_size=3)) if shape else []
    )
    x = make_data(shape, jnp.dtype(dtype))
    function = apply_transforms(
        nesting, lambda *args: getattr(jaxdrop, name)(*args, broadcast_dims=axes)
    )
    output, noise = function(key, x, jnp.float32(rate))
    shared = [1 if i in axes or i - len(shape) in axes else size for i, size in enumerate(shape)]
    draw, apply = FORMULAS[name]
    assert_close(noise, draw(reference.draw_bits(key, shared), rate), 1e-4 * (noise.dtype != bool))
    assert_close(
        output, apply(to_double_precision(x), to_double_precision(noise), rate), TOLERANCES[dtype]
    )
    assert output.dtype == x.dtype


@pytest.mark.parametrize("example_count", [10, pytest.param(40, marks=pytest.mark.slow)])
def test_transforms_preserve_output_and_gradient(example_count):
    shapes = st.tuples(*[st.integers(1, 7)] * 4)
    examples = given(st.sampled_from(CASES), KEYS, shapes, DTYPES, RATES, NESTINGS)
    settings(max_examples=example_count)(examples(check_output_and_gradient))()


def check_output_and_gradient(case, key, shape, dtype, rate, nesting):
    x, function = make_data(shape, jnp.dtype(dtype)), apply_transforms(nesting, case.call)
    output, vjp_fn, noise = jax.vjp(lambda x: function(key, x, jnp.float32(rate)), x, has_aux=True)
    assert_close(noise, case.call(key, x, rate)[1], 1e-5 * case.is_differentiable)
    x, noise = to_double_precision(x), to_double_precision(noise)
    assert_close(output, case.train(x, noise, rate), TOLERANCES[dtype])
    slope = case.train(x + 1, noise, rate) - case.train(x, noise, rate)
    assert_close(vjp_fn(jnp.ones_like(output))[0], slope, TOLERANCES[dtype])


@given(st.data(), KEYS, st.lists(st.integers(1, 9), min_size=1, max_size=4), RATES)
def test_token_dropout_keeps_the_smallest_draws(source, key, shape, rate):
    axis = source.draw(st.integers(0, len(shape) - 1))
    prefix = source.draw(st.integers(0, shape[axis] - 1))
    count = max(1, int((1 - rate + 1e-6) * (shape[axis] - prefix)))
    bits = reference.draw_bits(key, shape[: axis + 1])
    bits[..., :prefix] = 0
    result = jaxdrop.token_dropout(key, np.zeros(shape), rate, axis=axis, num_prefix=prefix)
    assert_same(result.indices, np.sort(np.argsort(bits, kind="stable")[..., : prefix + count]))
