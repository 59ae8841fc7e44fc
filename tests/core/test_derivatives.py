"""One traced program can be differentiated in several ways, in any order."""

import jax
import jax.numpy as jnp
import pytest

import jaxdrop
from tests.helpers import assert_close, make_data, make_key


def apply_gaussian_dropout(x, other):
    return jaxdrop.gaussian_dropout(make_key(), x, jax.nn.sigmoid(other.mean())).output


def attend_with_bias(x, other):
    return jaxdrop.attention(make_key(), *[x[:, :, None]] * 3, 0.2, bias=other[None, None])[:, :, 0]


def attend_with_scale(x, other):
    return jaxdrop.attention(make_key(), *[x[:, :, None]] * 3, 0.2, scale=other.mean())[:, :, 0]


def make_depth_layer(matmul_count):
    """Returns a layer. With many matmuls, `x` needs far more residuals than `other` does."""

    def call(x, other):
        def branch(x):
            for i in range(matmul_count):
                x = jnp.tanh(x @ jnp.eye(4, k=i % 2))
            return jnp.sin(x @ other)

        return jaxdrop.stochastic_depth(make_key(), branch, x, 1e-6, batch_axis=None).output

    return call


@pytest.mark.parametrize(
    "layer",
    [
        apply_gaussian_dropout,
        attend_with_bias,
        attend_with_scale,
        make_depth_layer(1),
        make_depth_layer(14),
    ],
)
def test_calls_of_one_jitted_layer_may_differ_in_what_is_perturbed(layer):
    arguments = make_data((2, 4, 4)), make_data((4, 4)) / 2

    def create_loss(order):
        shared = jax.jit(lambda *xs: layer(*xs))  # A new function, with no cached trace.

        def compute_loss(*perturbed):
            calls = [(perturbed[0], arguments[1]), (arguments[0], perturbed[1])]
            return sum(jnp.square(shared(*calls[i])).sum() for i in order)

        return compute_loss

    def differentiate(loss):
        return jax.jit(jax.grad(loss, (0, 1)))(*arguments)

    with jaxdrop.forward_mode():  # Plain differentiation.
        expected = differentiate(lambda *xs: jnp.square(layer(*xs)).sum())
    for order in [(0, 1), (1, 0)]:
        loss = create_loss(order)
        assert_close(differentiate(loss), expected, 1e-4)
        assert_close(differentiate(jax.checkpoint(loss)), expected, 1e-4)
