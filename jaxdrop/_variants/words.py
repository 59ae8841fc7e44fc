"""Word dropout, which replaces integers."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jax.typing import ArrayLike

from jaxdrop._core.arguments import (
    Flag,
    check_array,
    check_flag,
    check_key,
    check_single_array,
    describe_value,
)
from jaxdrop._core.axes import (
    Axes,
    broadcasts_to,
    check_key_varies,
    get_noise_shape,
    get_varying_axes,
    make_grid_like,
    mark_varying,
    shard_like,
)
from jaxdrop._core.generator import derive_seed_words
from jaxdrop._core.noise import draw_keep_mask
from jaxdrop._core.rate import Rate, Step, is_zero, resolve_rate
from jaxdrop._core.results import Masked
from jaxdrop._variants.base import VariantSpec

_NAME = "word_dropout"


class WordDropoutSpec(VariantSpec):
    """The specification of word dropout."""

    def needs_key(self, rate: float | Array) -> bool:
        return not (isinstance(rate, float) and rate in (0, 1))


def word_dropout(
    key: Array | None,
    ids: ArrayLike,
    rate: Rate,
    *,
    replacement: ArrayLike,
    protect: ArrayLike | None = None,
    broadcast_dims: Axes = (),
    deterministic: Flag = False,
    step: Step = None,
) -> Masked[Array]:
    """Replaces each integer with probability `rate`: `output = where(mask, ids, replacement)`.

    It turns words into an unknown token, or class labels into the null label of classifier-free
    guidance. Bowman et al., "Generating Sentences from a Continuous Space", 2016.

    Args:
        key, broadcast_dims, deterministic, step: As for `dropout`.
        ids: An array of integers.
        rate: As for `dropout`. Integers have no NaN, so an invalid traced rate raises when the
            program runs, through a Python callback.
        replacement: An integer that fits the dtype of `ids`, or an array of them that broadcasts
            against it.
        protect: Booleans that broadcast against `ids`, and are True where nothing may be dropped,
            such as `ids == pad_id`.

    Returns:
        `(output, mask)`. The mask is that of `dropout`, and also True where protected.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> key, ids = jax.random.key(0), jnp.tile(jnp.array([7, 0]), (100, 1))
    >>> output, mask = jaxdrop.word_dropout(key, ids, 0.5, replacement=1, protect=ids == 0)
    >>> jnp.unique(output[:, 0]).tolist(), jnp.unique(output[:, 1]).tolist()
    ([1, 7], [0])
    """
    if key is not None:
        check_key(_NAME, key)
    ids = _check_ids(ids)
    replacement, protect = _check_replacement(replacement, ids), _check_protect(protect, ids)
    shape = get_noise_shape(_NAME, ids.shape, broadcast_dims)
    spec = WordDropoutSpec(_NAME)
    deterministic = check_flag(_NAME, deterministic)
    rate = resolve_rate(_NAME, rate, step, deterministic is True, spec.domain)
    if is_zero(rate):
        return Masked(ids, _make_all_true_mask(shape, ids, protect))
    key = check_key(_NAME, key) if spec.needs_key(rate) else None
    is_unchecked = isinstance(rate, Tracer)
    if deterministic is not False:
        rate = jnp.where(deterministic, 0, rate)
    if is_unchecked:
        rate = _assert_not_nan(rate, ids)
    return _replace_ids(shape, key, ids, rate, replacement, protect)


@functools.partial(jax.jit, keep_unused=True)
def _assert_not_nan(rate: Array, ids: Array) -> Array:
    """Returns the traced `rate`, and raises at run time if it is NaN, which encodes invalid.

    A pure callback has no effect, so the caller keeps fast dispatch. A valid rate skips it.
    """

    def run_callback(rate: Array) -> Array:
        checked = jax.pure_callback(_raise_if_nan, rate, rate, vmap_method="expand_dims")
        return mark_varying(get_varying_axes(rate), checked)

    def check_rate(rate: Array) -> Array:
        return lax.cond(jnp.isnan(rate), run_callback, lambda rate: rate, rate)

    rate = lax.stop_gradient(rate).astype(np.float32)
    mesh = jax.sharding.get_abstract_mesh()
    mesh = jax.typeof(ids).sharding.mesh if mesh.empty else mesh
    if not (axes := {*mesh.auto_axes, *mesh.explicit_axes}):
        return check_rate(rate)
    # Every device must raise, or the others would deadlock in a collective.
    return jax.shard_map(
        check_rate, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), axis_names=axes
    )(rate)


def _raise_if_nan(rate: Any) -> Any:
    if np.isnan(np.asarray(rate)).any():  # Under `vmap`, this also receives valid rates.
        raise ValueError(
            f"{_NAME}: the traced rate is NaN or outside [0, 1], or a module's step is not set. "
            "Pass the fraction to drop, and call set_step on a model that has a schedule."
        )
    return rate


@functools.partial(jax.jit, static_argnums=0)
def _replace_ids(
    shape: tuple[int, ...],
    key: Array | None,
    ids: Array,
    rate: float | Array,
    replacement: Array,
    protect: Array | None,
) -> Masked[Array]:
    if key is None:
        mask = shard_like(ids, jnp.full(shape, rate == 0))
    else:
        check_key_varies(_NAME, key, ids)
        mask = draw_keep_mask(
            derive_seed_words(key), make_grid_like(ids, shape), jnp.asarray(rate, np.float32)
        )
    mask = _apply_protect(mask, protect)
    return Masked(jnp.where(mask, ids, lax.broadcast_to_rank(replacement, ids.ndim)), mask)


@functools.partial(jax.jit, static_argnums=0, keep_unused=True)
def _make_all_true_mask(shape: tuple[int, ...], ids: Array, protect: Array | None) -> Array:
    return _apply_protect(shard_like(ids, jnp.ones(shape, bool)), protect)


def _apply_protect(mask: Array, protect: Array | None) -> Array:
    return mask if protect is None else mask | lax.broadcast_to_rank(protect, mask.ndim)


def _check_ids(value: Any) -> Array:
    ids = check_array(_NAME, value, "ids")
    if ids.dtype.kind not in "iu":
        raise TypeError(
            f"{_NAME}: ids must be integers, got {ids.dtype}. "
            "Pass the tokens or labels themselves; for their embeddings, use dropout."
        )
    if isinstance(value, np.ndarray) and not _is_representable(value, ids.dtype):
        raise ValueError(
            f"{_NAME}: ids has values from {value.min()} to {value.max()}, which JAX would wrap "
            f"to {ids.dtype}. Set jax_enable_x64, or use smaller ids."
        )
    return ids


def _is_representable(values: np.ndarray, dtype: Any) -> bool:
    limits = np.iinfo(dtype)
    return not values.size or (limits.min <= int(values.min()) and int(values.max()) <= limits.max)


def _check_replacement(value: Any, ids: Array) -> Array:
    is_traced = isinstance(value, Tracer)
    values: Any = (
        value if is_traced else np.asarray(check_single_array(_NAME, value, "replacement"))
    )
    if values.dtype.kind not in "iu":
        raise TypeError(
            f"{_NAME}: replacement must be an integer that fits {ids.dtype}, got "
            f"{describe_value(value)}. Pass the id of the unknown token or of the null label."
        )
    if is_traced and not np.can_cast(values.dtype, ids.dtype):
        raise TypeError(
            f"{_NAME}: replacement is a traced {values.dtype}, which may not fit ids of type "
            f"{ids.dtype}. Pass a Python int, or cast one to the type of the other."
        )
    if not is_traced and not _is_representable(values, ids.dtype):
        raise ValueError(
            f"{_NAME}: replacement, {describe_value(value)}, does not fit ids of type {ids.dtype}. "
            "Cast ids to a type that can represent it."
        )
    return _check_broadcast("replacement", values.astype(ids.dtype), ids)


def _check_protect(value: Any, ids: Array) -> Array | None:
    if value is None:
        return None
    protect = check_array(_NAME, value, "protect")
    if protect.dtype != bool:
        raise TypeError(
            f"{_NAME}: protect must be boolean, got {describe_value(value)}. "
            "For a list of tokens to "
            "keep, pass jnp.isin(ids, jnp.array(tokens)); for zeros and ones, protect != 0."
        )
    return _check_broadcast("protect", protect, ids)


def _check_broadcast(argument: str, array: Array, ids: Array) -> Array:
    if not broadcasts_to(array.shape, ids.shape):
        raise ValueError(
            f"{_NAME}: {argument} of shape {array.shape} does not fit ids of shape {ids.shape}. "
            "Counting from the last axis, each size must be 1 or that of ids."
        )
    return array
