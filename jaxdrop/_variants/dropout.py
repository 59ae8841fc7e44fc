"""Standard dropout, and its two steps as functions: drawing a mask and applying it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from jaxdrop._core.arguments import Flag, check_array, check_choice, check_data, check_key
from jaxdrop._core.axes import (
    Axes,
    NoiseShape,
    broadcasts_to,
    check_mask_varies,
    check_shape,
    get_noise_shape,
    make_grid_like,
)
from jaxdrop._core.generator import derive_seed_words
from jaxdrop._core.noise import (
    compute_keep_scale,
    draw_keep_mask,
    get_working_dtype,
    mask_and_scale,
    prevent_masked_load,
)
from jaxdrop._core.rate import Rate, Step, is_zero, resolve_rate
from jaxdrop._core.results import Masked
from jaxdrop._variants.base import Variant, check_key_and_data, run_variant

Rescale = Literal["train", "eval", "none"]
_RESCALE_MODES = get_args(Rescale)


@dataclasses.dataclass(frozen=True)
class DropoutVariant(Variant):
    """Sets dropped elements to 0, and rescales in the mode that `rescale` selects."""

    rescale: Rescale = "train"

    def __post_init__(self) -> None:
        check_choice(self.name, "rescale", self.rescale, _RESCALE_MODES)

    @property
    def applies_in_evaluation(self) -> bool:
        return self.rescale == "eval"

    def compute_scale(self, rate: Array) -> Array:
        """Returns the scale of kept elements. `0 * rate` propagates an invalid rate's NaN."""
        return compute_keep_scale(rate) if self.rescale == "train" else 1 + 0 * rate

    def apply_noise(self, noise: Array, rate: Array, *data: Array) -> Array:
        mask = prevent_masked_load(data[0], noise)
        return mask_and_scale(data[0], mask, self.compute_scale(rate))

    def evaluate(self, rate: Array, *data: Array) -> Array:
        return mask_and_scale(data[0], rate < 1, 1 - rate)


def dropout(
    key: Array | None,
    x: ArrayLike,
    rate: Rate,
    *,
    broadcast_dims: Axes = (),
    noise_shape: NoiseShape = None,
    rescale: Rescale = "train",
    deterministic: Flag = False,
    step: Step = None,
) -> Masked[Array]:
    """Sets each element to 0 with probability `rate`: `output = mask * x / (1 - rate)`.

    Srivastava et al., "Dropout: A Simple Way to Prevent Neural Networks from Overfitting", 2014.

    Args:
        key: One PRNG key, which the call consumes. May be None where nothing is drawn.
        x: A floating or complex array.
        rate: The probability of dropping: a number, a traced scalar or a schedule `step -> rate`.
        broadcast_dims: Axes along which one mask is shared.
        noise_shape: The mask's shape, as another way to share it. It broadcasts against `x`,
            and None stands for that axis's size.
        rescale: "train" divides by `1 - rate` in training, "eval" multiplies by it in
            evaluation, and "none" does neither.
        deterministic: True to evaluate. May be traced.
        step: The step at which to evaluate a schedule.

    Returns:
        `(output, mask)`. The mask is True where kept, and has size 1 on shared axes.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> output, mask = jaxdrop.dropout(jax.random.key(0), jnp.ones((100, 100)), 0.2)
    >>> jnp.unique(output).tolist(), round(float(mask.mean()), 1)
    ([0.0, 1.25], 0.8)
    """
    x = check_key_and_data("dropout", key, x)
    shape = get_noise_shape("dropout", x.shape, broadcast_dims, noise_shape)
    return Masked(
        *run_variant(
            DropoutVariant("dropout", rescale), key, (x,), rate, shape, deterministic, step
        )
    )


def keep_mask(
    key: Array,
    shape: int | Sequence[int],
    rate: Rate,
    *,
    step: Step = None,
    out_sharding: NamedSharding | jax.P | None = None,
) -> Array:
    """Returns the mask that `dropout` draws for this key, shape and rate: True where kept.

    Args:
        key: One PRNG key, which the call consumes.
        shape: The mask's shape.
        rate: The probability of False. An invalid traced rate keeps nothing.
        step: The step at which to evaluate a schedule.
        out_sharding: The mask's sharding on an explicit mesh.

    >>> import jax, jaxdrop
    >>> round(float(jaxdrop.keep_mask(jax.random.key(0), (100, 100), 0.3).mean()), 1)
    0.7
    """
    key = check_key("keep_mask", key)
    shape = check_shape("keep_mask", shape)
    resolved = resolve_rate("keep_mask", rate, step)
    if is_zero(resolved):
        return jnp.ones(shape, bool, out_sharding=out_sharding)
    return _draw_sharded_mask(shape, out_sharding, key, resolved)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _draw_sharded_mask(
    shape: tuple[int, ...], sharding: NamedSharding | jax.P | None, key: Array, rate: Array | float
) -> Array:
    grid = make_grid_like(jnp.ones(shape, bool, out_sharding=sharding), shape)
    return draw_keep_mask(derive_seed_words(key), grid, jnp.asarray(rate, np.float32))


def apply_mask(
    x: ArrayLike, mask: ArrayLike, rate: Rate, *, rescale: Rescale = "train", step: Step = None
) -> Array:
    """Applies a mask as `dropout` does in training: `mask * x / (1 - rate)`.

    Args:
        x: A floating or complex array.
        mask: Booleans, or integers, that are true where kept. It broadcasts against `x`.
        rate: The rate at which the mask was drawn.
        rescale: Only "train" divides by `1 - rate`.
        step: The step at which to evaluate a schedule.

    >>> import jaxdrop
    >>> jaxdrop.apply_mask([1.0, 2.0, 3.0], [True, False, True], 0.5).tolist()
    [2.0, 0.0, 6.0]
    """
    is_traced = isinstance(mask, Tracer)
    x, mask = check_data("apply_mask", x), check_array("apply_mask", mask, "mask")
    if mask.dtype.kind not in "biu":
        raise TypeError(
            f"apply_mask: mask must be boolean, got {mask.dtype}. "
            "It comes after the data; for a mask of zeros and ones, pass mask != 0."
        )
    if not broadcasts_to(mask.shape, x.shape):
        raise ValueError(
            f"apply_mask: mask of shape {mask.shape} does not fit x of shape {x.shape}. "
            "Counting from the last axis, each size must be 1 or that of x."
        )
    variant = DropoutVariant("apply_mask", rescale)
    resolved = resolve_rate("apply_mask", rate, step)
    if is_traced and variant.needs_key(resolved):
        check_mask_varies("apply_mask", mask, x)
    return _apply_mask(variant, x, mask, resolved)


@functools.partial(jax.jit, static_argnums=0)
def _apply_mask(variant: DropoutVariant, x: Array, mask: Array, rate: Array | float) -> Array:
    rate = lax.stop_gradient(jnp.asarray(rate, get_working_dtype(x.dtype)))
    mask = lax.broadcast_to_rank(mask.astype(bool), x.ndim)
    return mask_and_scale(x, mask, variant.compute_scale(rate))
