"""Validates axes and shapes, and computes the shape and the sharding of noise."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.export import is_symbolic_dim

from jaxdrop._core.arguments import check_integers, to_tuple
from jaxdrop._core.generator import Grid

Axes = int | Sequence[int]
NoiseShape = Sequence[int | None] | None


def check_axes(name: str, argument: str, axes: Axes, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns `axes` as non-negative indices into `shape`."""
    rank = len(shape)
    axes = check_integers(name, argument, axes)
    for axis in axes:
        if not -rank <= axis < rank:
            hint = f"Use axes from {-rank} to {rank - 1}." if rank else "A scalar has no axes."
            raise ValueError(
                f"{name}: {argument} has axis {axis}, out of range for shape {shape}. {hint}"
            )
    return tuple(axis % rank for axis in axes)


def check_axis(name: str, argument: str, axis: int, shape: tuple[int, ...]) -> int:
    """Returns `axis` as a non-negative index into `shape`."""
    axes = check_axes(name, argument, axis, shape)
    if len(axes) != 1:
        raise TypeError(f"{name}: {argument} must be one axis, got {axis!r}. Pass an int.")
    return axes[0]


def check_shape(name: str, shape: int | Sequence[int]) -> tuple[int, ...]:
    """Returns the user's `shape` argument as a tuple of non-negative sizes."""
    sizes = check_integers(name, "shape", shape)
    if any(size < 0 for size in sizes):
        raise ValueError(f"{name}: shape cannot be {sizes}. Give each axis a size of 0 or more.")
    return sizes


def broadcasts_to(source_shape: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Returns whether `source_shape` can be broadcast to `shape`."""
    pairs = zip(reversed(source_shape), reversed(shape), strict=False)
    return len(source_shape) <= len(shape) and all(size in (1, n) for size, n in pairs)


def get_noise_shape(
    name: str, shape: tuple[int, ...], broadcast_dims: Axes, noise_shape: NoiseShape = None
) -> tuple[int, ...]:
    """Returns the shape of the noise: `shape`, with size 1 on the broadcast axes."""
    shared_axes = check_axes(name, "broadcast_dims", broadcast_dims, shape)
    if noise_shape is None:
        return tuple(1 if axis in shared_axes else size for axis, size in enumerate(shape))
    requested = to_tuple(noise_shape)
    if shared_axes:
        raise ValueError(
            f"{name}: got both broadcast_dims={shared_axes} and noise_shape={requested}. "
            "They are two ways to share a mask: pass one."
        )
    if len(requested) <= len(shape):
        padded = (1,) * (len(shape) - len(requested)) + requested
        check_integers(
            name, "noise_shape", [s for s in requested if s is not None and not is_symbolic_dim(s)]
        )
        sizes: tuple[Any, ...] = tuple(
            dim if size is None or size == dim else size if is_symbolic_dim(size) else int(size)
            for size, dim in zip(padded, shape, strict=True)
        )
        if broadcasts_to(sizes, shape):
            return sizes
    raise ValueError(
        f"{name}: noise_shape {requested} does not fit shape {shape}. Counting from the last axis, "
        "each entry must be 1 to share the mask, or else None or that axis's size."
    )


def make_grid_like(x: Array, shape: tuple[int, ...]) -> Grid:
    """Returns a grid of `shape` with the sharding of `x`, replicated on the broadcast axes."""
    return Grid(x.shape, jax.typeof(x).sharding).with_shape(shape)


def shard_like(x: Array, constant: Array) -> Array:
    """Shards `constant`, which does not depend on `x`, as noise for `x` would be sharded."""
    if (sharding := make_grid_like(x, constant.shape).sharding) is not None:
        constant = jax.sharding.reshard(constant, sharding)
    mesh = jax.typeof(x).sharding.mesh
    # A broadcast constant is small, and a dependence on a slice of `x` would add a collective.
    if mesh.are_all_axes_auto and mesh.size > 1 and constant.shape == x.shape:
        # XLA propagates the sharding of `x` through this select before it simplifies it away.
        constant = jnp.where(jnp.isnan(x), constant, constant)
    return mark_varying(get_varying_axes(x), constant)


def get_varying_axes(*arrays: Array) -> frozenset[Hashable]:
    """Returns the shard_map axes over which any of the arrays differs from shard to shard."""
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in arrays))


def check_key_varies(name: str, key: Array, *data: Array) -> None:
    """Raises if, inside shard_map, `data` varies over a mesh axis and `key` does not."""
    if axes := _format_replicated_axes(key, data):
        raise ValueError(
            f"{name}: inside shard_map the data varies over mesh axis {axes} but key does not, "
            "so every shard would repeat one mask. For independent masks, pass "
            f"jax.random.fold_in(key, jax.lax.axis_index({axes})). To share the mask on purpose, "
            f"pass jax.lax.pcast(key, {axes}, to='varying')."
        )


def check_mask_varies(name: str, mask: Array, x: Array) -> None:
    """Raises if, inside shard_map, `x` varies over a mesh axis and `mask` does not."""
    if axes := _format_replicated_axes(mask, (x,)):
        raise ValueError(
            f"{name}: inside shard_map x varies over mesh axis {axes} but mask does not, so every "
            "shard would repeat it. For independent masks, draw it with "
            f"jax.random.fold_in(key, jax.lax.axis_index({axes})). To share the mask on purpose, "
            f"pass jax.lax.pcast(mask, {axes}, to='varying')."
        )


def _format_replicated_axes(source: Array, data: tuple[Array, ...]) -> str:
    """Returns the repr of the mesh axes over which `data` varies but not `source`, or ""."""
    axes = sorted(get_varying_axes(*data) - get_varying_axes(source), key=str)
    return repr(axes[0] if len(axes) == 1 else tuple(axes)) if axes else ""


def mark_varying(axes: frozenset[Hashable], x: Array) -> Array:
    """Marks `x` as varying over these shard_map axes, as its gradient will."""
    missing = tuple(sorted(axes - get_varying_axes(x), key=str))
    return lax.pcast(x, missing, to="varying") if missing else x


def make_zeros_from_aval(aval: Any) -> Array:
    """Returns zeros with the shape, dtype, sharding and varying axes of `aval`."""
    sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
    zeros = jnp.zeros(aval.shape, aval.dtype, out_sharding=sharding)
    return mark_varying(aval.manual_axis_type.varying, zeros)
