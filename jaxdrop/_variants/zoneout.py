"""Zoneout, for the state of a recurrent cell."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxdrop._core.arguments import Flag, check_data
from jaxdrop._core.axes import Axes, broadcasts_to, get_noise_shape, make_grid_like
from jaxdrop._core.noise import apply_affine
from jaxdrop._core.rate import Rate, Step
from jaxdrop._core.results import Masked
from jaxdrop._variants.base import Variant, check_key_and_data, run_variant


@dataclasses.dataclass(frozen=True)
class ZoneoutVariant(Variant):
    """Takes dropped elements from the old state. `0 * rate` propagates an invalid rate's NaN."""

    @property
    def applies_in_evaluation(self) -> bool:
        return True

    def apply_noise(self, noise: Array, rate: Array, *data: Array) -> Array:
        return apply_affine(lambda new, old: jnp.where(noise, new, old) * (1 + 0 * rate), *data)

    def evaluate(self, rate: Array, *data: Array) -> Array:
        def interpolate(new: Array, old: Array) -> Array:
            return jnp.where(rate == 1, 0, new * (1 - rate)) + jnp.where(rate == 0, 0, old * rate)

        return apply_affine(interpolate, *data)


def zoneout(
    key: Array | None,
    new: ArrayLike,
    old: ArrayLike,
    rate: Rate,
    *,
    broadcast_dims: Axes = (),
    deterministic: Flag = False,
    step: Step = None,
) -> Masked[Array]:
    """Returns `new` where kept and `old` where dropped; in evaluation, their expected value.

    Krueger et al., "Zoneout: Regularizing RNNs by Randomly Preserving Hidden Activations", 2017.

    Args:
        key, rate, broadcast_dims, deterministic, step: As for `dropout`.
        new: The state after this time step.
        old: The state before it. It is broadcast and cast to match `new`.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> new, old = jnp.ones(100), jnp.zeros(100)
    >>> jnp.unique(jaxdrop.zoneout(jax.random.key(0), new, old, 0.25).output).tolist()
    [0.0, 1.0]
    >>> jnp.unique(jaxdrop.zoneout(None, new, old, 0.25, deterministic=True).output).tolist()
    [0.75]
    """
    name = "zoneout"
    new, old = check_key_and_data(name, key, new, "new"), check_data(name, old, "old")
    if not broadcasts_to(old.shape, new.shape) or (old.dtype.kind == "c" != new.dtype.kind):
        raise ValueError(
            f"{name}: old, {old.dtype}{list(old.shape)}, does not fit new, "
            f"{new.dtype}{list(new.shape)}. Pass one state, after and before the time step."
        )
    if jax.typeof(old) != jax.typeof(new):
        sharding = make_grid_like(new, new.shape).sharding
        old = jnp.broadcast_to(old.astype(new.dtype), new.shape, out_sharding=sharding)
    shape = get_noise_shape(name, new.shape, broadcast_dims)
    return Masked(
        *run_variant(ZoneoutVariant(name), key, (new, old), rate, shape, deterministic, step)
    )
