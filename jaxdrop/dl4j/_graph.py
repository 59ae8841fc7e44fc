"""DL4J's graph vertices and layers that take more than one `jax.numpy` call."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxdrop._core.arguments import check_array, check_count, check_data, check_integers
from jaxdrop._core.axes import Axes, check_axes, check_axis
from jaxdrop._core.noise import get_working_dtype
from jaxdrop._core.results import Masked, Noisy, Selected


def l2_normalize(x: ArrayLike, axes: Axes | None = None) -> Array:
    """Returns `x / max(norm, 1e-8)` over `axes`, or all but the first. Its gradient is finite at 0.

    Args:
        x: A batch.
        axes: The axes that each norm covers.

    >>> l2_normalize([[0.0, -2.0], [0.0, 0.0]]).tolist()
    [[0.0, -1.0], [0.0, 0.0]]
    """
    x = check_data("l2_normalize", x)
    if axes is None and x.ndim < 2:
        raise ValueError(
            f"l2_normalize: x of shape {x.shape} has no axis after the batch's. "
            "Pass a batch, or axes=0 for one vector."
        )
    axes = range(1, x.ndim) if axes is None else check_axes("l2_normalize", "axes", axes, x.shape)
    promoted = x.astype(get_working_dtype(x.dtype)) if x.dtype.itemsize < 4 else x
    norm = jnp.maximum(_compute_norm(promoted, tuple(axes)), 1e-8)
    return (promoted / norm.astype(promoted.dtype)).astype(x.dtype)


def l2_distance(a: ArrayLike, b: ArrayLike) -> Array:
    """Returns each example's Euclidean distance, (B, 1). Its gradient is 0 where `a` equals `b`.

    Args:
        a, b: Two batches of one shape.

    >>> l2_distance([[3.0, 0.0]], [[0.0, 4.0]]).tolist()
    [[5.0]]
    """
    a, b = check_data("l2_distance", a, "a"), check_data("l2_distance", b, "b")
    if a.shape != b.shape or not a.ndim:
        raise _make_shape_error("l2_distance", a, b, "Pass two batches of one shape.")
    distance = _compute_norm(a - b, tuple(range(1, a.ndim)))
    return distance.reshape(len(a), 1).astype(jnp.finfo(jnp.result_type(a, b)).dtype)


def stack(arrays: Sequence[ArrayLike]) -> Array:
    """Concatenates batches. Series (B, C, T) of unequal length get zeros at the end.

    Args:
        arrays: Batches that differ only in size and, for series, in length.

    >>> stack([jnp.ones((1, 2, 3)), jnp.ones((4, 2, 5))]).shape
    (5, 2, 5)
    """
    first, *_ = checked = _check_arrays("stack", arrays)
    fixed_axes = slice(1, 2 if first.ndim == 3 else None)
    for x in checked:
        if x.ndim != first.ndim or x.shape[fixed_axes] != first.shape[fixed_axes]:
            raise _make_shape_error("stack", first, x, "Only batch sizes and lengths may differ.")
    if first.ndim == 3:
        length = max(x.shape[2] for x in checked)
        checked = [jnp.pad(x, ((0, 0), (0, 0), (0, length - x.shape[2]))) for x in checked]
    return jnp.concatenate(checked)


def merge(arrays: Sequence[ArrayLike], axis: int = 1, dtype: DTypeLike | None = None) -> Array:
    """Concatenates features, after a cast to `dtype`: by default, the one that JAX promotes to.

    Args:
        arrays: Batches that differ only on `axis`.
        axis: The feature axis.
        dtype: The type of the result.

    >>> merge([jnp.ones((4, 2)), jnp.ones((4, 3))]).shape
    (4, 5)
    """
    first, *_ = checked = _check_arrays("merge", arrays)
    axis = check_axis("merge", "axis", axis, first.shape)
    for x in checked:
        if x.ndim != first.ndim or any(
            x.shape[i] != first.shape[i] for i in range(x.ndim) if i != axis
        ):
            raise _make_shape_error("merge", first, x, f"Only the size of axis {axis} may differ.")
    return jnp.concatenate(checked, axis, dtype=dtype)


def repeat_vector(x: ArrayLike, n: int, time_axis: int = 2) -> Array:
    """Repeats (B, C) to (B, C, n), or with `time_axis=1` to (B, n, C).

    Args:
        x: A batch of vectors.
        n: The number of time steps.
        time_axis: The time axis of the result.

    >>> repeat_vector(jnp.ones((4, 2)), 3).shape
    (4, 2, 3)
    """
    x, n = check_array("repeat_vector", x), check_count("repeat_vector", "n", n, 1)
    if x.ndim != 2:
        raise ValueError(f"repeat_vector: x cannot have shape {x.shape}. Pass (batch, features).")
    axis = check_axis("repeat_vector", "time_axis", time_axis, (*x.shape, n))
    return jnp.expand_dims(x, axis).repeat(n, axis)


def crop_1d(x: ArrayLike, cropping: int | Sequence[int], time_axis: int = 2) -> Array:
    """Removes `(left, right)` time steps, or one number of them from both ends.

    Args:
        x: A batch of series.
        cropping: How many steps to remove.
        time_axis: The time axis of `x`.

    >>> crop_1d(jnp.ones((4, 2, 10)), (1, 3)).shape
    (4, 2, 6)
    """
    x, widths = check_array("crop_1d", x), check_integers("crop_1d", "cropping", cropping)
    axis = check_axis("crop_1d", "time_axis", time_axis, x.shape)
    if len(widths) not in (1, 2) or min(widths) < 0 or widths[0] + widths[-1] >= x.shape[axis]:
        raise ValueError(
            f"crop_1d: cropping {cropping!r} does not fit axis {axis} of shape {x.shape}. "
            "Pass (left, right), both 0 or more, that leave at least one step."
        )
    return lax.slice_in_dim(x, widths[0], x.shape[axis] - widths[-1], axis=axis)


def _compute_norm(x: Array, axes: tuple[int, ...]) -> Array:
    """Returns the L2 norm of `x` over `axes` in the working dtype, with gradient 0 at 0."""
    squares = jnp.sum(jnp.abs(x).astype(get_working_dtype(x.dtype)) ** 2, axes, keepdims=True)
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def _check_arrays(name: str, arrays: Sequence[ArrayLike]) -> list[Array]:
    if isinstance(arrays, Masked | Noisy | Selected):
        raise TypeError(f"{name}: arrays is the result {arrays}. Pass its .output in a list.")
    checked = [check_array(name, x, "each of arrays") for x in arrays]
    if not checked or not checked[0].ndim:
        raise ValueError(f"{name}: arrays contains no batch. Pass a list of at least one.")
    return checked


def _make_shape_error(name: str, a: Array, b: Array, hint: str) -> ValueError:
    return ValueError(f"{name}: shapes {a.shape} and {b.shape} do not fit. {hint}")
