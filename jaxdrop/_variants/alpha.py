"""Alpha dropout, for self-normalising networks."""

import dataclasses

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxdrop._core.arguments import Flag, check_number
from jaxdrop._core.axes import Axes, NoiseShape, get_noise_shape
from jaxdrop._core.noise import apply_affine
from jaxdrop._core.rate import RATE_BELOW_1, Rate, Step
from jaxdrop._core.results import Masked
from jaxdrop._variants.base import Variant, check_key_and_data, run_variant

SELU_SATURATION = -1.7580993408473766


@dataclasses.dataclass(frozen=True)
class AlphaVariant(Variant):
    """Sets dropped elements to `saturation`, then restores mean 0 and variance 1."""

    saturation: float

    domain = RATE_BELOW_1

    def __post_init__(self) -> None:
        self._set_option("saturation", check_number(self.name, "saturation", self.saturation))

    def apply_noise(self, noise: Array, rate: Array, *data: Array) -> Array:
        scale = 1 / jnp.sqrt((1 - rate) * (1 + self.saturation**2 * rate))
        offset = scale * self.saturation * jnp.where(noise, -rate, 1 - rate)
        return apply_affine(lambda x: jnp.where(noise, x * scale, 0), *data, offset=offset)


def alpha_dropout(
    key: Array | None,
    x: ArrayLike,
    rate: Rate,
    *,
    broadcast_dims: Axes = (),
    noise_shape: NoiseShape = None,
    saturation: float = SELU_SATURATION,
    deterministic: Flag = False,
    step: Step = None,
) -> Masked[Array]:
    """Dropout that keeps mean 0 and variance 1: `a * (x if kept else saturation) + b`.

    With `k = 1 - rate`, `a = (k + saturation^2 k rate)^-1/2` and `b = -a rate saturation`.
    Klambauer et al., "Self-Normalizing Neural Networks", 2017.

    Args:
        key, x, broadcast_dims, noise_shape, deterministic, step: As for `dropout`.
        rate: The probability of dropping, below 1.
        saturation: What a dropped element becomes. By default, SELU's lower limit.

    >>> import jax, jaxdrop
    >>> x = jax.random.normal(jax.random.key(0), (100, 100))
    >>> round(float(jaxdrop.alpha_dropout(jax.random.key(1), x, 0.3).output.std()), 1)
    1.0
    """
    name = "alpha_dropout"
    x = check_key_and_data(name, key, x)
    shape = get_noise_shape(name, x.shape, broadcast_dims, noise_shape)
    return Masked(
        *run_variant(AlphaVariant(name, saturation), key, (x,), rate, shape, deterministic, step)
    )
