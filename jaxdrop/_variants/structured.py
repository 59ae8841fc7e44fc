"""Dropout of whole channels, examples and blocks."""

from collections.abc import Sequence

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxdrop._core.arguments import Flag, check_integers
from jaxdrop._core.axes import check_axis
from jaxdrop._core.rate import Rate, Step
from jaxdrop._core.results import Masked
from jaxdrop._variants.base import check_key_and_data, run_variant
from jaxdrop._variants.drop_block import DropBlockVariant
from jaxdrop._variants.dropout import DropoutVariant, Rescale


def spatial_dropout(
    key: Array | None,
    x: ArrayLike,
    rate: Rate,
    *,
    channel_axis: int = -1,
    batch_axis: int | None = 0,
    rescale: Rescale = "train",
    deterministic: Flag = False,
    step: Step = None,
) -> Masked[Array]:
    """Drops whole channels: one draw for each example and channel, at any rank.

    Tompson et al., "Efficient Object Localization Using Convolutional Networks", 2015.

    Args:
        key, x, rate, rescale, deterministic, step: As for `dropout`.
        channel_axis: The channel axis. It is never inferred from the rank.
        batch_axis: The batch axis, or None for one example.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> jaxdrop.spatial_dropout(jax.random.key(0), jnp.ones((2, 8, 8, 3)), 0.5).mask.shape
    (2, 1, 1, 3)
    """
    name = "spatial_dropout"
    x = check_key_and_data(name, key, x)
    shape = _compute_mask_shape(x.shape, _check_layout(name, x.shape, batch_axis, channel_axis))
    return Masked(
        *run_variant(DropoutVariant(name, rescale), key, (x,), rate, shape, deterministic, step)
    )


def drop_path(
    key: Array | None,
    x: ArrayLike,
    rate: Rate,
    *,
    batch_axis: int | None = 0,
    rescale: Rescale = "train",
    deterministic: Flag = False,
    step: Step = None,
) -> Masked[Array]:
    """Drops whole examples from a residual branch: one draw for each.

    Huang et al., "Deep Networks with Stochastic Depth", 2016.

    Args:
        key, x, rate, rescale, deterministic, step: As for `dropout`.
        batch_axis: The batch axis, or None for one draw for the whole array.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> jaxdrop.drop_path(jax.random.key(0), jnp.ones((4, 16, 8)), 0.5).mask.shape
    (4, 1, 1)
    """
    name = "drop_path"
    x = check_key_and_data(name, key, x)
    axes = () if batch_axis is None else (check_axis(name, "batch_axis", batch_axis, x.shape),)
    shape = _compute_mask_shape(x.shape, axes)
    return Masked(
        *run_variant(DropoutVariant(name, rescale), key, (x,), rate, shape, deterministic, step)
    )


def drop_block(
    key: Array | None,
    x: ArrayLike,
    rate: Rate,
    *,
    block_size: int | Sequence[int],
    channel_axis: int = -1,
    batch_axis: int | None = 0,
    deterministic: Flag = False,
    step: Step = None,
) -> Masked[Array]:
    """Drops whole blocks inside each feature map, and divides the rest by `1 - rate`.

    On average a fraction `rate` of each map is dropped, allowing for overlaps. The centre is
    dropped more often than the edges. Ghiasi, Lin and Le, "DropBlock", 2018.

    Args:
        key, x, rate, deterministic, step: As for `dropout`.
        block_size: One size, or one for each spatial axis. A block larger than the map covers it.
        channel_axis, batch_axis: As for `spatial_dropout`. The other 1 to 3 axes are the map.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> x = jnp.ones((16, 14, 14, 32))
    >>> round(float(jaxdrop.drop_block(jax.random.key(0), x, 0.2, block_size=5).mask.mean()), 1)
    0.8
    """
    name = "drop_block"
    x = check_key_and_data(name, key, x)
    non_spatial = _check_layout(name, x.shape, batch_axis, channel_axis)
    spatial = [axis for axis in range(x.ndim) if axis not in non_spatial]
    if not 1 <= len(spatial) <= 3:
        raise ValueError(
            f"{name}: x of shape {x.shape} has {len(spatial)} axes besides batch and channels. "
            "Pass maps of 1 to 3 dimensions, with batch_axis=None for one example."
        )
    sizes = check_integers(name, "block_size", block_size)
    if len(sizes) not in (1, len(spatial)) or min(sizes) < 1:
        raise ValueError(
            f"{name}: block_size cannot be {block_size!r}. "
            f"Pass one positive size, or one for each of the {len(spatial)} spatial axes."
        )
    size_by_axis = dict(zip(spatial, sizes * len(spatial), strict=False))
    block = tuple(size_by_axis.get(axis, 1) for axis in range(x.ndim))
    variant = DropBlockVariant(
        name, "train", block, is_sharded=jax.typeof(x).sharding.mesh.size > 1
    )
    return Masked(*run_variant(variant, key, (x,), rate, x.shape, deterministic, step))


def _check_layout(
    name: str, shape: tuple[int, ...], batch_axis: int | None, channel_axis: int
) -> tuple[int, ...]:
    """Returns the channel axis, and the batch axis if there is one."""
    channel = check_axis(name, "channel_axis", channel_axis, shape)
    if batch_axis is None:
        return (channel,)
    batch = check_axis(name, "batch_axis", batch_axis, shape)
    if batch == channel:
        raise ValueError(
            f"{name}: batch_axis={batch_axis} and channel_axis={channel_axis} are one axis of "
            f"shape {shape}. Pass batch_axis=None for one example."
        )
    return batch, channel


def _compute_mask_shape(shape: tuple[int, ...], axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size if axis in axes else 1 for axis, size in enumerate(shape))
