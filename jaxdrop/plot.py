"""Plots, with Matplotlib from the `plot` extra. Each function takes and returns Axes."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from jax.typing import ArrayLike
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.typing import ColorType

from jaxdrop._core.arguments import check_count, check_single_array
from jaxdrop._core.axes import broadcasts_to
from jaxdrop._core.rate import Rate
from jaxdrop._core.schedule import is_schedule

__all__ = ["band", "mask", "schedule"]

_MAX_INTERVAL_COUNT = 2000


def mask(
    x: ArrayLike, mask: ArrayLike, *, ax: Axes | None = None, color: ColorType = "crimson"
) -> Axes:
    """Draws a vector, matrix or (H, W, 3) image, and tints what the mask drops.

    A soft mask, or one that differs between an image's colours, tints in proportion.

    Args:
        x: The data.
        mask: True where kept. It broadcasts against `x`.
        ax: The Axes to draw on. By default, the current Axes.
        color: The tint.

    >>> import jaxdrop, numpy as np
    >>> from matplotlib.figure import Figure
    >>> ax = jaxdrop.plot.mask(np.eye(4), np.tri(4), ax=Figure().subplots())
    """
    data = np.asarray(check_single_array("plot.mask", x), np.float32)
    kept = np.asarray(check_single_array("plot.mask", mask, "mask"), np.float32)
    is_image = data.ndim == 3 and data.shape[2] == 3
    if not (data.ndim in (1, 2) or is_image) or not broadcasts_to(kept.shape, data.shape):
        raise ValueError(
            f"plot.mask: cannot draw x of shape {data.shape} under a mask of shape {kept.shape}. "
            "Index both down to one vector, matrix or (H, W, 3) image."
        )
    kept = np.broadcast_to(kept, data.shape)
    if is_image:
        data, kept = (data - data.min()) / (np.ptp(data) or 1), kept.mean(2)
    tint = np.tile(to_rgba(color), (*np.atleast_2d(kept).shape, 1))
    tint[..., 3] = 0.75 * np.clip(1 - kept, 0, 1)
    ax = _get_axes(ax)
    ax.imshow(np.atleast_2d(data), cmap="gray", interpolation="nearest")
    ax.imshow(tint, interpolation="nearest")
    ax.set(xticks=[], yticks=[])
    return ax


def schedule(rate: Rate, steps: int, *, ax: Axes | None = None, **style: Any) -> Axes:
    """Draws a schedule, or a constant rate, from step 0 to `steps`.

    Up to 2,000 steps, every step is drawn. Beyond that, one pseudorandom step is drawn from each
    of 2,000 equal intervals, so that a periodic schedule shows its range whatever its period.

    Args:
        rate: A number, or a function of the step.
        steps: The last step to show.
        ax: The Axes to draw on. By default, the current Axes.
        **style: Passed to `Axes.plot`.

    >>> import jaxdrop
    >>> from matplotlib.figure import Figure
    >>> jaxdrop.plot.schedule(lambda step: step / 200, 100, ax=Figure().subplots()).get_ylabel()
    'rate'
    """
    steps = check_count("plot.schedule", "steps", steps, 1)
    edges = np.unique(np.linspace(0, steps, _MAX_INTERVAL_COUNT + 1).round().astype(np.int64))
    samples = np.random.default_rng(0).integers(edges[:-1], edges[1:])
    indices = np.unique([0, *samples, steps])
    ax = _get_axes(ax)
    ax.plot(
        indices,
        [float(np.asarray(rate(step) if is_schedule(rate) else rate)) for step in indices.tolist()],
        **style,
    )
    ax.set(xlabel="step", ylabel="rate")
    return ax


def band(
    x: ArrayLike,
    prediction: tuple[ArrayLike, ArrayLike],
    *,
    ax: Axes | None = None,
    width: float = 2,
    **style: Any,
) -> Axes:
    """Draws the mean from `mc.predict` against `x`, with a band of `width` standard deviations.

    Args:
        x: One number for each point, in any order.
        prediction: The mean and the variance at each point.
        ax: The Axes to draw on. By default, the current Axes.
        width: The half-width of the band, in standard deviations.
        **style: Passed to `Axes.plot`.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> from matplotlib.figure import Figure
    >>> key, x = jax.random.key(0), jnp.linspace(0, 1, 20)
    >>> prediction = jaxdrop.mc.predict(key, lambda key: jaxdrop.dropout(key, x, 0.1).output, 50)
    >>> ax = jaxdrop.plot.band(x, prediction, ax=Figure().subplots())
    """
    inputs, mean, variance = (
        np.asarray(check_single_array("plot.band", value, argument), float)
        for argument, value in zip(("x", "mean", "variance"), (x, *prediction), strict=True)
    )
    if not inputs.size == mean.size == variance.size == max(mean.shape, default=1):
        raise ValueError(
            f"plot.band: x of shape {inputs.shape} does not fit a mean of shape {mean.shape}. "
            "Pass one number of each for every point."
        )
    order = np.argsort(inputs.ravel())
    inputs, mean, margin = (array.ravel()[order] for array in (inputs, mean, width * variance**0.5))
    ax = _get_axes(ax)
    (line,) = ax.plot(inputs, mean, **style)
    ax.fill_between(inputs, mean - margin, mean + margin, color=line.get_color(), alpha=0.25, lw=0)
    return ax


def _get_axes(ax: Axes | None) -> Axes:
    return plt.gca() if ax is None else ax
