"""The shared implementation: a `Variant` defines the formulas, and `run_variant` applies them."""

import abc
import dataclasses
import functools
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdrop._core.arguments import Flag, check_data, check_flag, check_key
from jaxdrop._core.axes import (
    check_key_varies,
    get_varying_axes,
    make_grid_like,
    mark_varying,
    shard_like,
)
from jaxdrop._core.backward import NoiseFunctions, apply_with_rematerialized_noise
from jaxdrop._core.generator import Grid, derive_seed_words, derive_substream, prevent_fusion
from jaxdrop._core.noise import draw_keep_mask, get_working_dtype
from jaxdrop._core.rate import RATE, Domain, Rate, Step, is_zero, resolve_rate


@dataclasses.dataclass(frozen=True)
class VariantSpec:
    """A variant's valid rates, and whether it changes the data in evaluation.

    Both functions and modules use this class. A subclass's fields are static options, named like
    the function's parameters and validated on construction. `name` is used in error messages.
    """

    name: str

    domain: ClassVar[Domain] = RATE

    def _set_option(self, option: str, value: object) -> None:
        """Sets the frozen field `option` to its validated, hashable `value`."""
        object.__setattr__(self, option, value)

    @property
    def applies_in_evaluation(self) -> bool:
        """Whether evaluation changes the data, instead of returning it as it is."""
        return False

    def needs_key(self, rate: float | Array) -> bool:
        """Returns whether training at the resolved `rate` draws random numbers."""
        return not is_zero(rate)


@dataclasses.dataclass(frozen=True)
class Variant(VariantSpec, abc.ABC):
    """The formulas of one dropout variant.

    Methods receive `rate` in the working dtype of the data, or NaN if it was invalid.
    """

    differentiable_rate: ClassVar[bool] = False
    is_fusible: ClassVar[bool] = True  # Whether `draw_noise` is elementwise.

    def needs_key(self, rate: float | Array) -> bool:
        return not (isinstance(rate, float) and (rate == 0 or (rate == 1 and self.domain == RATE)))

    def draw_noise(self, seed: Array, grid: Grid, rate: Array) -> Array:
        """Returns the mask or noise."""
        return draw_keep_mask(seed, grid, rate)

    def get_identity_value(self, x: Array) -> bool | np.floating:
        """Returns the scalar that fills the mask or noise when nothing is drawn."""
        return True

    @abc.abstractmethod
    def apply_noise(self, noise: Array, rate: Array, *data: Array) -> Array:
        """Returns the training output, which is affine in `data` and is `data[0]` at rate 0."""

    def evaluate(self, rate: Array, *data: Array) -> Array:
        """Returns the output in evaluation."""
        return data[0]


def check_key_and_data(name: str, key: Array | None, x: ArrayLike, argument: str = "x") -> Array:
    """Returns `x` as an array. `key` is checked first, so that swapped arguments are detected."""
    if key is not None:
        check_key(name, key)
    return check_data(name, x, argument)


class NoiseSpec(NamedTuple):
    """The static description of one array to perturb."""

    shape: tuple[int, ...]  # The shape of the noise.
    stream: int | None = None  # The substream index, when several arrays share one key.


def run_variant(
    variant: Variant,
    key: Array | None,
    data: tuple[Array, ...],
    rate: Rate,
    shape: tuple[int, ...],
    deterministic: Flag,
    step: Step,
) -> tuple[Array, Array]:
    """Returns the output of `variant` and its noise of `shape`. `key` and `data` are validated."""
    specs = (NoiseSpec(shape),)
    outputs, noises = apply_to_arrays(variant, key, [data], rate, specs, deterministic, step)
    return outputs[0], noises[0]


def apply_to_arrays(
    variant: Variant,
    key: Array | None,
    data: list[tuple[Array, ...]],
    rate: Rate,
    specs: tuple[NoiseSpec, ...],
    deterministic: Flag,
    step: Step,
) -> tuple[list[Array], list[Array]]:
    """Applies `variant` to each entry of `data` in one compiled call."""
    name, inputs = variant.name, [arrays[0] for arrays in data]
    deterministic = check_flag(name, deterministic)
    # Most variants are the identity in evaluation, which equals training at rate 0.
    disabled = False if variant.applies_in_evaluation else deterministic
    # The rate is a dynamic argument, so that a new value causes no recompilation.
    value = resolve_rate(name, rate, step, disabled, variant.domain)
    if is_zero(value):
        return inputs, _fill_noise(variant, specs, inputs)
    if deterministic is True:
        return _evaluate_arrays(variant, value, data), _fill_noise(variant, specs, inputs)
    if key is None and variant.needs_key(resolve_rate(name, rate, step, domain=variant.domain)):
        check_key(name, key)
    if deterministic is False or not variant.applies_in_evaluation:
        return _train_arrays(variant, specs, key, value, data)
    outputs, noises = _train_arrays(variant, specs, key, jnp.where(deterministic, 0, value), data)
    select = functools.partial(jnp.where, deterministic)
    return list(map(select, _evaluate_arrays(variant, value, data), outputs)), noises


@functools.partial(jax.jit, static_argnums=(0, 1))
def _train_arrays(
    variant: Variant,
    specs: tuple[NoiseSpec, ...],
    key: Array | None,
    rate: float | Array,
    data: list[tuple[Array, ...]],
) -> tuple[list[Array], list[Array]]:
    if key is None:  # Everything is dropped, whatever the seed.
        seed = jnp.zeros(4, np.uint32)
    else:
        check_key_varies(variant.name, key, *jax.tree.leaves(data))
        seed = derive_seed_words(key)
    seeds = [seed]
    if specs and specs[0].stream is not None:
        streams = np.array([[spec.stream] for spec in specs], np.uint32)
        # Materializing the seeds keeps their hash out of each array's kernel.
        seeds = jnp.unstack(_materialize(derive_substream(seed[None], jnp.asarray(streams))))
    results = [
        _train_array(variant, spec.shape, seed, rate, arrays)
        for spec, seed, arrays in zip(specs, seeds, data, strict=False)
    ]
    return [output for output, _ in results], [noise for _, noise in results]


@functools.partial(jax.jit, static_argnums=(0, 1))  # Traced once for arrays of one type.
def _train_array(
    variant: Variant,
    shape: tuple[int, ...],
    seed: Array,
    resolved_rate: float | Array,
    data: tuple[Array, ...],
) -> tuple[Array, Array]:
    rate = _cast_rate(variant, resolved_rate, data[0])
    axes = get_varying_axes(seed, rate)
    rate, data = jax.tree.map(functools.partial(mark_varying, axes), (rate, data))
    grid = make_grid_like(data[0], shape)

    def draw_noise(seed: Array, rate: Array) -> Array:
        noise = variant.draw_noise(seed, grid, rate)
        return _materialize(noise) if _should_materialize(noise, data[0]) else noise

    functions = NoiseFunctions(draw_noise, variant.apply_noise, variant.is_fusible)
    return apply_with_rematerialized_noise(functions, seed, rate, data)


def _should_materialize(noise: Array, x: Array) -> bool:
    """Returns whether to materialize broadcast `noise`, which fusion recomputes for each element.

    The exception is a mask whose rows are short enough for the CPU to unroll, and so to compute
    once for many rows. Such a mask vectorises badly if it is materialized.
    """
    if x.size < max(2**16, 8 * noise.size) or noise.shape[-1] == 1:
        return False
    return not (noise.dtype == bool and 16 <= noise.shape[-1] <= 32 and noise.shape[-2] == 1)


def _materialize(x: Array) -> Array:
    """Returns the seeds or noise `x` in a form that XLA does not fuse into its consumers.

    In jax 0.10, XLA:CPU fuses across a barrier. Floating noise has a division that prevents it.
    """
    if not jnp.issubdtype(x.dtype, jnp.floating):
        x = prevent_fusion(x.astype(np.uint8) if x.dtype == bool else x).astype(x.dtype)
    return lax.optimization_barrier(x)


@functools.partial(jax.jit, static_argnums=0)
def _evaluate_arrays(
    variant: Variant, rate: float | Array, data: list[tuple[Array, ...]]
) -> list[Array]:
    return [variant.evaluate(_cast_rate(variant, rate, arrays[0]), *arrays) for arrays in data]


@functools.partial(jax.jit, static_argnums=(0, 1), keep_unused=True)
def _fill_noise(variant: Variant, specs: tuple[NoiseSpec, ...], arrays: list[Array]) -> list[Array]:
    def make_noise(spec: NoiseSpec, x: Array) -> Array:
        return shard_like(x, jnp.full(spec.shape, variant.get_identity_value(x)))

    return list(map(make_noise, specs, arrays))


def _cast_rate(variant: Variant, rate: float | Array, x: Array) -> Array:
    rate = lax.convert_element_type(rate, get_working_dtype(x.dtype))
    return rate if variant.differentiable_rate else lax.stop_gradient(rate)
