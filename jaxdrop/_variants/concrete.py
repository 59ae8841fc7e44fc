"""Concrete dropout, whose rate can be learned. Gal, Hron and Kendall, "Concrete Dropout", 2017."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxdrop._core.arguments import Flag, check_count, check_data, check_number
from jaxdrop._core.axes import Axes, get_noise_shape
from jaxdrop._core.generator import Grid, generate_bits
from jaxdrop._core.learned_rate import clamp_learned_rate
from jaxdrop._core.noise import bits_to_odds, compute_keep_scale, get_working_dtype, mask_and_scale
from jaxdrop._core.rate import RATE_BELOW_1, Rate, Step, resolve_rate
from jaxdrop._core.results import Masked
from jaxdrop._variants.base import Variant, check_key_and_data, run_variant

_MAX_INTEGER_POWER = 1000


@dataclasses.dataclass(frozen=True)
class ConcreteVariant(Variant):
    """Multiplies by a mask that is relaxed to lie between 0 and 1."""

    temperature: float

    differentiable_rate = True

    def __post_init__(self) -> None:
        temperature = check_number(self.name, "temperature", self.temperature, above=0)
        self._set_option("temperature", temperature)

    def draw_noise(self, seed: Array, grid: Grid, rate: Array) -> Array:
        at_bound = (rate == 0) | (rate == 1)
        safe_rate = jnp.where(at_bound, 0.5, rate)  # Keeps infinities out of the gradient.
        noise_odds = bits_to_odds(generate_bits(seed, grid)).astype(rate.dtype)
        mask = _compute_soft_mask(1 / self.temperature, noise_odds, safe_rate / (1 - safe_rate))
        # At rate 0 the mask's derivative is 0 below temperature 1, and infinite above it.
        near_zero = 1 - noise_odds * rate if self.temperature == 1 else 1
        return jnp.where(rate == 0, near_zero, jnp.where(at_bound, 0, mask))

    def get_identity_value(self, x: Array) -> np.floating:
        return get_working_dtype(x.dtype)(1)

    def apply_noise(self, noise: Array, rate: Array, *data: Array) -> Array:
        scale = compute_keep_scale(rate)
        if self.temperature > 1:  # The derivative at rate 0 is infinite, and 0 replaces it.
            scale = jnp.where(rate == 0, 1, scale)
        return mask_and_scale(data[0], noise != 0, noise * scale)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _compute_soft_mask(power: float, noise_odds: Array, rate_odds: Array) -> Array:
    """Returns the relaxed mask `1 / (1 + (noise_odds * rate_odds)^power)`."""
    # The usual temperatures, such as 0.1 and 2/3, need only a few products in place of log and exp.
    if power <= _MAX_INTEGER_POWER and power.is_integer():
        return 1 / (1 + (noise_odds * rate_odds) ** int(power))
    if power <= _MAX_INTEGER_POWER and (2 * power).is_integer():
        return 1 / (1 + jnp.sqrt(noise_odds * rate_odds) ** int(2 * power))
    return jax.nn.sigmoid((jnp.log(noise_odds) + jnp.log(rate_odds)) * -power)


@_compute_soft_mask.defjvp
def _compute_soft_mask_jvp(
    power: float, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Returns a tangent that is finite where the power overflows. `noise_odds` has no tangent."""
    noise_odds, rate_odds = primals
    mask = _compute_soft_mask(power, noise_odds, rate_odds)
    # Computing the complement as `1 - mask` would cancel at a small rate.
    complement = _compute_soft_mask(power, 1 / noise_odds, 1 / rate_odds)
    return mask, mask * complement * (tangents[1] * -power / rate_odds)


def concrete_dropout(
    key: Array | None,
    x: ArrayLike,
    rate: Rate,
    *,
    temperature: float = 0.1,
    broadcast_dims: Axes = (),
    deterministic: Flag = False,
    step: Step = None,
) -> Masked[Array]:
    """Returns `mask * x / (1 - rate)` for a soft mask, so that the rate has a gradient.

    The mask is `1 - sigmoid((logit(rate) + logit(u)) / temperature)`, for uniform `u`.

    Args:
        key, x, rate, broadcast_dims, deterministic, step: As for `dropout`.
        temperature: Static and positive. The lower it is, the nearer the mask is to 0 or 1.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> output, mask = jaxdrop.concrete_dropout(jax.random.key(0), jnp.ones((100, 100)), 0.3)
    >>> mask.dtype.name, round(float(mask.mean()), 1)
    ('float32', 0.7)
    """
    name = "concrete_dropout"
    x = check_key_and_data(name, key, x)
    shape = get_noise_shape(name, x.shape, broadcast_dims)
    return Masked(
        *run_variant(
            ConcreteVariant(name, temperature), key, (x,), rate, shape, deterministic, step
        )
    )


def concrete_regularizer(
    weights: ArrayLike,
    rate: Rate,
    *,
    weight_scale: ArrayLike,
    dropout_scale: ArrayLike,
    num_inputs: int | None = None,
    step: Step = None,
) -> Array:
    """Returns the term that a layer after `concrete_dropout` adds to the loss.

    With `k = 1 - rate`, it is
    `weight_scale * sum(weights^2) / k + dropout_scale * num_inputs * (rate log rate + k log k)`.

    Args:
        weights: The layer's kernel.
        rate: The rate of the dropout on the layer's input, below 1.
        weight_scale: In the paper, the prior length scale squared over the number of examples.
        dropout_scale: In the paper, 1 or 2 over the number of examples.
        num_inputs: The number of input features. It is required unless `weights` is a matrix,
            for which the default is `weights.shape[0]`, as in Flax.
        step: The step at which to evaluate a schedule.

    >>> import jax.numpy as jnp, jaxdrop
    >>> float(jaxdrop.concrete_regularizer(jnp.ones((3, 2)), 0.5, weight_scale=1, dropout_scale=0))
    12.0
    """
    name = "concrete_regularizer"
    weights = check_data(name, weights, "weights")
    if num_inputs is None and weights.ndim != 2:
        raise ValueError(
            f"{name}: num_inputs is required for weights of shape {weights.shape}, which is not "
            "a matrix. Pass the layer's number of input features or channels."
        )
    num_inputs = check_count(
        name, "num_inputs", len(weights) if num_inputs is None else num_inputs, 0
    )
    dtype = get_working_dtype(weights.dtype)
    rate = clamp_learned_rate(rate)
    resolved = jnp.asarray(resolve_rate(name, rate, step, domain=RATE_BELOW_1), dtype)
    safe_rate = jnp.where(resolved == 0, 0.5, resolved)
    entropy = jnp.where(
        resolved == 0, 0, -safe_rate * jnp.log(safe_rate) - (1 - safe_rate) * jnp.log1p(-safe_rate)
    )
    magnitudes = jnp.abs(weights) if jnp.iscomplexobj(weights) else weights
    squares = jnp.sum(magnitudes.astype(dtype) ** 2)
    return squares / (1 - resolved) * weight_scale - entropy * num_inputs * dropout_scale
