"""nnx's RNN, extended to pass a key and the time index to its cell."""

import copy
import functools
from typing import Any

from flax import nnx
from jax import Array

from jaxdrop._flax.cell import needs_key, select_cell_kwargs
from jaxdrop._flax.rnn import add_time, call_cell, call_rnn
from jaxdrop.nnx._cell import DropoutCell
from jaxdrop.nnx._layer import RngSource


class RNN(nnx.RNN):
    """Flax's `RNN`, which also passes `key` and `time` to a cell that accepts them.

    Each call draws one key from the stream of the first `DropoutCell` in training. If the cell
    contains no `DropoutCell`, the key comes from the RNN's own `rngs`, whose default seed is 0 in
    every RNN. The arguments, state and carry are those of Flax's `RNN`.

    >>> import jax.numpy as jnp, jaxdrop
    >>> from flax import nnx
    >>> rngs = nnx.Rngs(0)
    >>> cell = jaxdrop.nnx.DropoutCell(nnx.GRUCell(3, 8, rngs=rngs), state_rate=0.2, rngs=rngs)
    >>> carry, outputs = jaxdrop.nnx.RNN(cell)(jnp.ones((2, 5, 3)), return_carry=True)
    >>> carry.shape, outputs.shape
    ((2, 8), (2, 5, 8))
    """

    @functools.wraps(nnx.RNN.__call__, assigned=())  # Wrappers read the signature.
    def __call__(self, inputs: Array, **kwargs: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Returns what Flax's `RNN` does, and takes the same keyword arguments."""
        adapter = _KeyedCell(self.cell, self._draw_key(kwargs.get("rngs")))
        rnn = copy.copy(self)  # A shallow copy, which shares all state.
        vars(rnn)["cell"] = adapter
        return call_rnn(nnx.RNN.__call__, rnn, inputs, kwargs)

    def _draw_key(self, rngs: RngSource | None) -> Array | None:
        cells = [cell for _, cell in nnx.iter_graph(self.cell) if isinstance(cell, DropoutCell)]
        if not cells and select_cell_kwargs(self.cell, key=None):
            stream = rngs["dropout"] if isinstance(rngs, nnx.Rngs) else rngs or self.rngs
            return None if stream is None else stream()
        streams = [cell.rngs for cell in cells if needs_key(cell)]
        if any(stream is None for stream in streams):
            raise ValueError(
                "RNN: a DropoutCell has rngs=None, but training needs a key. Pass "
                "rngs=nnx.Rngs(seed) to the DropoutCell's constructor, or call model.eval()."
            )
        return _draw_one_key(streams[0]) if streams and streams[0] is not None else None


def _draw_one_key(stream: nnx.RngStream) -> Array:
    """Returns a single key, also from the stream of cells that `nnx.vmap` has stacked."""
    return nnx.vmap(_draw_one_key)(stream)[0] if stream.count.shape else stream()


class _KeyedCell(nnx.RNNCellBase):
    """The adapter between Flax's `cell(carry, x)` and a cell that takes `key` and `time`."""

    def __init__(self, cell: nnx.RNNCellBase, key: Array | None) -> None:
        self.cell = cell
        self.get_key = lambda: key  # A constant of the loop, which `state_axes` does not affect.

    @property
    def num_feature_axes(self) -> int:
        return self.cell.num_feature_axes

    def initialize_carry(self, input_shape: tuple[int, ...], *args: Any, **kwargs: Any) -> Any:
        return add_time(self.cell.initialize_carry(input_shape, *args, **kwargs))

    def __call__(self, carry: Any, inputs: Array) -> tuple[Any, Any]:
        return call_cell(self.cell, self.get_key(), carry, inputs)
