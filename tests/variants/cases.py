"""The table of variants that the shared guarantees are tested on."""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrop
from tests.helpers import to_double_precision

SHAPE = (4, 6, 6, 8)


@dataclasses.dataclass(frozen=True)
class Case:
    """`call(key, x, rate, **flags)`, with NumPy formulas for its output in both modes."""

    name: str
    call: Callable
    train: Callable = lambda x, noise, rate: np.where(noise, x / (1 - rate), 0)
    evaluate: Callable = lambda x, rate: x
    noise_shape: tuple = SHAPE
    identity_value: object = True
    drops_to_zero: bool = True  # Whether dropped elements become 0.
    is_differentiable: bool = False  # Whether the rate has a gradient.
    # The derivative of the output at rate 0, from `x` and the noise per unit of `stddev`.
    derivative_at_zero: Callable = lambda x, normal: 0 * x

    def compute_slope(self, noise, rate):
        """Returns the derivative of each output element with respect to its input, in NumPy."""
        return self.train(np.ones(SHAPE), noise, rate) - self.train(np.zeros(SHAPE), noise, rate)

    def compute_loss_and_gradient(self, key, x, rate):
        """Returns `sum(sin(output))` and its gradient in NumPy, from the call's noise."""
        noise = to_double_precision(self.call(key, x, rate)[1])
        output = self.train(to_double_precision(x), noise, rate)
        slope = self.train(to_double_precision(x) + 1, noise, rate) - output
        return np.sin(output).sum(), np.cos(output) * slope


def bind_options(function, **options):
    return functools.partial(function, **options)


def compute_unscaled_output(x, mask, rate):
    return np.where(mask, x, 0)


def compute_alpha_output(x, mask, rate, saturation=-1.7580993408473766):
    a = (1 - rate + saturation**2 * (1 - rate) * rate) ** -0.5
    return a * np.where(mask, x, saturation) - a * rate * saturation


def call_zoneout(key, x, rate, **flags):
    old = -0.5 * x if jnp.issubdtype(x.dtype, jnp.inexact) else x
    return jaxdrop.zoneout(key, x, old, rate, **flags)


def wrap_tree_function(function, **options):
    def call(key, x, rate, **flags):
        output, noise = function(
            key, {"a": 1, "x": x}, rate, select={"a": 0, "x": 1}, **options, **flags
        )
        return output["x"], noise["x"]

    return call


ADDITIVE_FIELDS = {
    "train": lambda x, noise, rate: x + noise,
    "identity_value": 0,
    "drops_to_zero": False,
    "is_differentiable": True,
}
MULTIPLICATIVE_FIELDS = ADDITIVE_FIELDS | {
    "train": lambda x, noise, rate: x * noise,
    "identity_value": 1,
}
CASES = [
    Case("dropout", jaxdrop.dropout),
    Case("shared", bind_options(jaxdrop.dropout, broadcast_dims=(0, -2)), noise_shape=(1, 6, 1, 8)),
    Case(
        "eval",
        bind_options(jaxdrop.dropout, rescale="eval"),
        compute_unscaled_output,
        lambda x, r: x * (1 - r),
    ),
    Case("none", bind_options(jaxdrop.dropout, rescale="none"), compute_unscaled_output),
    Case(
        "alpha",
        bind_options(jaxdrop.alpha_dropout, broadcast_dims=1),
        compute_alpha_output,
        noise_shape=(4, 1, 6, 8),
        drops_to_zero=False,
    ),
    Case("spatial", jaxdrop.spatial_dropout, noise_shape=(4, 1, 1, 8)),
    Case("path", bind_options(jaxdrop.drop_path, batch_axis=-1), noise_shape=(1, 1, 1, 8)),
    Case("block", bind_options(jaxdrop.drop_block, block_size=(2, 3))),
    Case(
        "zoneout",
        call_zoneout,
        lambda x, mask, rate: np.where(mask, x, -0.5 * x),
        lambda x, rate: x * (1 - 1.5 * rate),
        drops_to_zero=False,
    ),
    Case("gaussian", jaxdrop.gaussian_dropout, **MULTIPLICATIVE_FIELDS),
    Case(
        "noise",
        bind_options(jaxdrop.gaussian_noise, noise_shape=(None, None)),
        noise_shape=(1, 1, 6, 8),
        derivative_at_zero=lambda x, normal: normal,
        **ADDITIVE_FIELDS,
    ),
    Case(
        "concrete",
        bind_options(jaxdrop.concrete_dropout, temperature=0.5),
        derivative_at_zero=lambda x, normal: x,
        **MULTIPLICATIVE_FIELDS | {"train": lambda x, mask, rate: x * mask / (1 - rate)},
    ),
    Case("connect", wrap_tree_function(jaxdrop.drop_connect)),
    Case(
        "weight_noise",
        wrap_tree_function(jaxdrop.weight_noise, additive=False),
        derivative_at_zero=lambda x, normal: x * normal,
        **MULTIPLICATIVE_FIELDS,
    ),
]


def parametrize_cases(condition=lambda case: True):
    """Parametrizes a test over the cases that satisfy `condition`."""
    cases = [case for case in CASES if condition(case)]
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def also_optimized(test):
    """Runs a test a second time among the slow tests, which compile with XLA's optimizations."""
    modes = ["default", pytest.param("optimized", marks=pytest.mark.slow)]
    return pytest.mark.usefixtures("xla_mode")(pytest.mark.parametrize("xla_mode", modes)(test))
