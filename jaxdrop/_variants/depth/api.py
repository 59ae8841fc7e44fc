"""`stochastic_depth`: its arguments, its mask and its scale."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdrop._core.arguments import Flag, check_flag, check_key, describe_value
from jaxdrop._core.axes import check_axis, check_key_varies, make_grid_like, shard_like
from jaxdrop._core.generator import derive_seed_words
from jaxdrop._core.noise import get_working_dtype
from jaxdrop._core.rate import Rate, Step, is_zero, resolve_rate
from jaxdrop._core.results import Masked
from jaxdrop._variants.base import check_key_and_data
from jaxdrop._variants.depth.mask import draw_balanced_mask
from jaxdrop._variants.depth.residual import Branch, Residual, State
from jaxdrop._variants.dropout import DropoutVariant, Rescale


def stochastic_depth(
    key: Array | None,
    branch: Callable[..., Array],
    x: ArrayLike,
    rate: Rate,
    *,
    batched: Sequence[Any] | Array = (),
    batch_axis: int | None = 0,
    rescale: Rescale = "train",
    deterministic: Flag = False,
    step: Step = None,
) -> Masked[Array]:
    """Returns `x + mask * branch(x, *batched) / (1 - rate)`, and skips the dropped examples' work.

    Each example is kept with probability `1 - rate`. The draws are not independent: the number
    kept is always the expected one, rounded up or down.

    Huang et al., "Deep Networks with Stochastic Depth", 2016.

    Args:
        key, rate, rescale, deterministic, step: As for `dropout`. A traced rate compiles the branch
            for up to ten batch sizes.
        branch: A pure function that returns an array like its first argument, for a batch of any
            size. It may close over weights and keys, but not over an array with a batch axis.
        x: A floating or complex array. The output has its dtype.
        batched: The branch's other arguments: arrays, or trees of them, whose axis 0 has a row for
            each example, or one row for all.
        batch_axis: The batch axis of `x`, or None to keep or skip the whole layer.

    Returns:
        `(output, mask)`. The mask is True where kept, and has size 1 except on the batch axis.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> def branch(x):
    ...     print("running on", len(x))
    ...     return 3 * x
    >>> output, mask = jaxdrop.stochastic_depth(jax.random.key(0), branch, jnp.ones((16, 4)), 0.25)
    running on 12
    >>> jnp.unique(output).tolist(), mask.shape, int(mask.sum())
    ([1.0, 5.0], (16, 1), 12)
    """
    name = "stochastic_depth"
    if not callable(branch):
        raise TypeError(
            f"{name}: branch must be a function, got {describe_value(branch)}. Pass key, branch, "
            "x, rate in that order. For a result that is already computed, use drop_path."
        )
    arguments = tuple(batched) if type(batched) in (tuple, list) else (batched,)
    leaves, treedef = jax.tree.flatten(arguments, is_list_of_numbers)
    stateless = Branch(lambda x, arrays: (branch(x, *treedef.unflatten(arrays)), {}), {})
    variant = DropoutVariant(name, rescale)
    return run_branch(variant, key, stateless, x, rate, leaves, batch_axis, deterministic, step)[0]


def run_branch(
    variant: DropoutVariant,
    key: Array | None,
    branch: Branch,
    x: ArrayLike,
    rate: Rate,
    batched: Sequence[Any],
    batch_axis: int | None,
    deterministic: Flag,
    step: Step = None,
    may_skip: bool = True,
) -> tuple[Masked[Array], State]:
    """Implements `stochastic_depth`, and also returns the updates to the state of `branch`."""
    name = variant.name
    x = check_key_and_data(name, key, x)
    axis = None if batch_axis is None else check_axis(name, "batch_axis", batch_axis, x.shape)
    arrays = [a if axis is None else _check_batched(name, a, x.shape[axis]) for a in batched]
    deterministic = check_flag(name, deterministic)
    disabled = deterministic is True and not variant.applies_in_evaluation
    resolved = resolve_rate(name, rate, step, disabled)
    if isinstance(deterministic, bool):
        rate = 0.0 if deterministic else resolved
    else:
        rate = resolved if is_zero(resolved) else jnp.where(deterministic, 0, resolved)
    if variant.needs_key(rate) and variant.needs_key(resolved):
        check_key_varies(name, check_key(name, key), x)
        mask = _draw_mask(axis, key, x, rate)
    else:
        mask = _make_constant_mask(axis, rate == 0, x)
    scale = _compute_scale(variant, get_working_dtype(x.dtype), resolved, deterministic)
    residual = Residual(name, branch, x, arrays, axis, mask, scale)
    should_skip = may_skip and x.size and not is_zero(rate)
    output, updates = residual.run_kept(rate) if should_skip else residual.run_all()
    return Masked(output, mask), updates


def is_list_of_numbers(value: Any) -> bool:
    """Returns whether `value` is a possibly nested list of Python numbers."""
    leaves = jax.tree.leaves(value) if isinstance(value, list) else []
    return bool(leaves) and all(isinstance(leaf, int | float) for leaf in leaves)


def _check_batched(name: str, value: Any, size: int) -> Array:
    array = jnp.asarray(value) if isinstance(value, list | np.ndarray) else value
    if not isinstance(array, Array) or array.shape[:1] not in ((size,), (1,)):
        raise ValueError(
            f"{name}: batched has {describe_value(array)}, but there are {size} examples. "
            "Each array "
            "needs a row for each on axis 0, or one row. Give the branch anything else through "
            "a closure or, in a module, by keyword."
        )
    return array


def _get_mask_shape(axis: int | None, x: Array) -> tuple[int, ...]:
    return tuple(size if i == axis else 1 for i, size in enumerate(x.shape))


@functools.partial(jax.jit, static_argnums=0, keep_unused=True)
def _draw_mask(axis: int | None, key: Array, x: Array, rate: float | Array) -> Array:
    size = 1 if axis is None else x.shape[axis]
    seed, rate = derive_seed_words(key), lax.stop_gradient(jnp.asarray(rate, np.float32))
    mask = draw_balanced_mask(seed, size, rate).reshape(_get_mask_shape(axis, x))
    sharding = make_grid_like(x, mask.shape).sharding
    return mask if sharding is None else jax.sharding.reshard(mask, sharding)


@functools.partial(jax.jit, static_argnums=0, keep_unused=True)
def _make_constant_mask(axis: int | None, value: bool | Array, x: Array) -> Array:
    return shard_like(x, jnp.full(_get_mask_shape(axis, x), value))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compute_scale(
    variant: DropoutVariant, dtype: Any, rate: float | Array, deterministic: bool | Array
) -> Array:
    rate = lax.stop_gradient(jnp.asarray(rate, dtype))
    evaluation_scale = 1 - rate if variant.applies_in_evaluation else 1
    return jnp.where(deterministic, evaluation_scale, variant.compute_scale(rate))
