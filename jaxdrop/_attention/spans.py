"""Equal-sized slices of an axis. The last overlaps its predecessor, so nothing is padded."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdrop._attention.problem import Tree, map_with_layout


class Span(NamedTuple):
    """Slice number `index`, of `size` elements, of an axis of `length` elements."""

    index: Any  # pyright: ignore[reportIncompatibleMethodOverride]
    size: int
    length: int

    @property
    def is_full(self) -> bool:
        return self.size == self.length

    @property
    def start(self) -> Any:
        return 0 if self.is_full else jnp.minimum(self.index * self.size, self.length - self.size)

    def get_positions(self, axis: int) -> Array:
        shape = tuple(self.size if i == axis else 1 for i in range(4))
        return self.start + lax.broadcasted_iota(np.int32, shape, axis)

    def is_unique(self, positions: Array) -> Any:
        """Returns which of `positions` are not also in the previous span."""
        is_divisible = self.is_full or self.length % self.size == 0
        return True if is_divisible else positions >= self.index * self.size

    def slice_axis(self, x: Array, axis: int) -> Array:
        """Returns this span of `axis`, or all of `x` if it is broadcast along `axis`."""
        if self.is_full or x.shape[axis] == 1:
            return x
        return lax.dynamic_slice_in_dim(
            x, self.start, self.size, axis, allow_negative_indices=False
        )


Spans = dict[str, Span]  # Keyed by the axis letters of a layout.


def balance_span_size(length: int, max_size: int) -> int:
    """Returns the span size that covers `length` with the fewest spans and the least overlap."""
    return math.ceil(length / math.ceil(length / max_size))


def slice_tree(tree: Tree, spans: Spans) -> Tree:
    """Returns the slice at `spans` of each array in `tree`."""
    return map_with_layout(lambda layout, x: get_slice(layout, x, spans), tree)


def get_slice(layout: str, x: Array, spans: Spans) -> Array:
    sizes = [
        spans[name].size if name in spans else n for name, n in zip(layout, x.shape, strict=True)
    ]
    if tuple(sizes) == x.shape:
        return x
    return lax.dynamic_slice(x, _get_starts(layout, spans), sizes, allow_negative_indices=False)


def set_slice(layout: str, x: Array, update: Array, spans: Spans) -> Array:
    """Returns `x` with the slice at `spans` replaced by `update`."""
    if update.shape == x.shape:
        return update
    return lax.dynamic_update_slice(
        x, update, _get_starts(layout, spans), allow_negative_indices=False
    )


def add_to_slice(layout: str, x: Array, update: Array, spans: Spans) -> Array:
    return set_slice(layout, x, get_slice(layout, x, spans) + update, spans)


def _get_starts(layout: str, spans: Spans) -> list[Array]:
    return [jnp.int32(spans[name].start if name in spans else 0) for name in layout]
