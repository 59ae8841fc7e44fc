"""Multiplicative and additive Gaussian noise."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxdrop._core.arguments import Flag, check_static_flag
from jaxdrop._core.axes import Axes, NoiseShape, get_noise_shape
from jaxdrop._core.generator import Grid, generate_bits
from jaxdrop._core.noise import apply_affine, bits_to_normal, get_working_dtype
from jaxdrop._core.rate import RATE_BELOW_1, STDDEV, Rate, Step
from jaxdrop._core.results import Noisy
from jaxdrop._variants.base import Variant, check_key_and_data, run_variant


@dataclasses.dataclass(frozen=True)
class GaussianNoiseVariant(Variant):
    """Adds N(0, stddev^2), or multiplies by N(1, stddev^2)."""

    additive: bool = True

    domain = STDDEV
    differentiable_rate = True

    def __post_init__(self) -> None:
        self._set_option("additive", check_static_flag(self.name, self.additive, "additive"))

    def compute_stddev(self, rate: Array) -> Array:
        """Returns the standard deviation for a rate."""
        return rate

    def draw_noise(self, seed: Array, grid: Grid, rate: Array) -> Array:
        stddev = self.compute_stddev(rate)
        noise = stddev * bits_to_normal(generate_bits(seed, grid)).astype(rate.dtype)
        return noise if self.additive else 1 + noise

    def get_identity_value(self, x: Array) -> np.floating:
        return get_working_dtype(x.dtype)(not self.additive)

    def apply_noise(self, noise: Array, rate: Array, *data: Array) -> Array:
        if self.additive:
            return apply_affine(lambda x: x, *data, offset=noise)
        return apply_affine(lambda x: x * noise, *data)


@dataclasses.dataclass(frozen=True)
class GaussianDropoutVariant(GaussianNoiseVariant):
    """Multiplies by noise that has the mean and variance of dropout's at this rate."""

    additive: bool = False

    domain = RATE_BELOW_1

    def compute_stddev(self, rate: Array) -> Array:
        # Two `where`s give gradient 0 at rate 0, where the square root's would be infinite.
        nonzero_rate = jnp.where(rate == 0, 0.5, rate)
        return jnp.where(rate == 0, 0, jnp.sqrt(nonzero_rate / (1 - nonzero_rate)))


def gaussian_dropout(
    key: Array | None,
    x: ArrayLike,
    rate: Rate,
    *,
    broadcast_dims: Axes = (),
    noise_shape: NoiseShape = None,
    deterministic: Flag = False,
    step: Step = None,
) -> Noisy[Array]:
    """Returns `x * noise`, for normal noise of mean 1 and variance `rate / (1 - rate)`.

    Srivastava et al., "Dropout: A Simple Way to Prevent Neural Networks from Overfitting", 2014.

    Args:
        key, x, broadcast_dims, noise_shape, deterministic, step: As for `dropout`.
        rate: Below 1. The output is differentiable in it, except at 0, where the gradient is 0.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> output, noise = jaxdrop.gaussian_dropout(jax.random.key(0), jnp.ones((100, 100)), 0.2)
    >>> round(float(output.mean()), 1), round(float(output.std()), 1)
    (1.0, 0.5)
    """
    name = "gaussian_dropout"
    x = check_key_and_data(name, key, x)
    shape = get_noise_shape(name, x.shape, broadcast_dims, noise_shape)
    return Noisy(
        *run_variant(GaussianDropoutVariant(name), key, (x,), rate, shape, deterministic, step)
    )


def gaussian_noise(
    key: Array | None,
    x: ArrayLike,
    stddev: Rate,
    *,
    broadcast_dims: Axes = (),
    noise_shape: NoiseShape = None,
    deterministic: Flag = False,
    step: Step = None,
) -> Noisy[Array]:
    """Returns `x + noise`, for real normal noise of mean 0.

    Args:
        key, x, broadcast_dims, noise_shape, deterministic, step: As for `dropout`.
        stddev: 0 or more, or a schedule. The output is differentiable in it, also at 0.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> output, noise = jaxdrop.gaussian_noise(jax.random.key(0), jnp.ones((100, 100)), 3.0)
    >>> round(float(output.std()))
    3
    """
    name = "gaussian_noise"
    x = check_key_and_data(name, key, x)
    shape = get_noise_shape(name, x.shape, broadcast_dims, noise_shape)
    return Noisy(
        *run_variant(GaussianNoiseVariant(name), key, (x,), stddev, shape, deterministic, step)
    )
