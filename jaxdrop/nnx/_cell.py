"""An nnx recurrent cell with dropout."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jaxdrop._core.rate import Rate
from jaxdrop._flax.cell import (
    NAME,
    RECURRENT_LAYERS,
    CellAdapter,
    DropFunction,
    get_floating_leaves,
    run_time_step,
)
from jaxdrop.nnx._graph import copy_module, propagate_state_updates
from jaxdrop.nnx._layer import RngSource, Stochastic
from jaxdrop.nnx._step import get_current_rate


class DropoutCell(Stochastic, nnx.RNNCellBase):
    """Adds dropout to a cell, for `jaxdrop.nnx.RNN`. Its carry is the wrapped cell's own.

    Gal and Ghahramani, "A Theoretically Grounded Application of Dropout in Recurrent Neural
    Networks", 2016.

    Args:
        cell: Any recurrent cell.
        input_rate: Dropout on the input, with one mask for all time steps.
        state_rate: Dropout on what the recurrent layers see of the state, likewise.
        zoneout_rate: `jaxdrop.zoneout` on the whole state, with a new mask at each time step.
        deterministic, rng_collection, rngs: As for `Dropout`.

    >>> import jax.numpy as jnp, jaxdrop
    >>> from flax import nnx
    >>> rngs = nnx.Rngs(0)
    >>> cell = jaxdrop.nnx.DropoutCell(nnx.GRUCell(3, 8, rngs=rngs), input_rate=0.2, rngs=rngs)
    >>> jaxdrop.nnx.RNN(cell)(jnp.ones((2, 5, 3))).shape
    (2, 5, 8)
    """

    def __init__(
        self,
        cell: nnx.RNNCellBase,
        *,
        input_rate: Rate = 0.0,
        state_rate: Rate = 0.0,
        zoneout_rate: Rate = 0.0,
        deterministic: bool = False,
        rng_collection: str = "dropout",
        rngs: RngSource | None = None,
    ) -> None:
        super().__init__(deterministic=deterministic, rng_collection=rng_collection, rngs=rngs)
        self.cell = cell
        self.input_rate, self.state_rate, self.zoneout_rate = input_rate, state_rate, zoneout_rate

    @property
    def num_feature_axes(self) -> int:
        return self.cell.num_feature_axes

    def initialize_carry(self, input_shape: tuple[int, ...], *args: Any, **kwargs: Any) -> Any:
        """Returns the wrapped cell's initial carry."""
        return self.cell.initialize_carry(input_shape, *args, **kwargs)

    def __call__(
        self, carry: Any, inputs: Array, key: Array | None = None, time: ArrayLike | None = None
    ) -> tuple[Any, Any]:
        """Returns the new carry and the output of one time step.

        Args:
            carry, inputs: As for the wrapped cell.
            key: The key of the whole sequence, which training needs. A new key gives new masks.
            time: The index of this time step, which zoneout needs in training.
        """
        return run_time_step(_ADAPTER, self, carry, inputs, key, time)


class _LayerWithInputDropout(nnx.Module):
    """A recurrent layer with dropout on its input. The key is data, so `nnx.jit` can take it."""

    def __init__(self, layer: nnx.Linear, drop: DropFunction) -> None:
        self.layer, self.drop = layer, nnx.data(drop)

    def __call__(self, h: Array, *args: Any, **kwargs: Any) -> Array:
        return self.layer(self.drop(h), *args, **kwargs)


def _get_stream_id(cell: DropoutCell) -> ArrayLike:
    """Returns the words of the stream's base key, which drawing from the stream does not change."""
    if cell.rngs is None:
        return np.zeros(0, np.uint32)
    return jax.random.key_data(cell.rngs.key[...])


def _call_with_state_dropout(
    cell: DropoutCell,
    carry: Any,
    inputs: Array,
    kwargs: Any,
    make_drop: Callable[[int], DropFunction],
) -> tuple[Any, int]:
    copy, features = copy_module(NAME, cell.cell), 0
    candidates = ((module, _get_recurrent_layers(module)) for _, module in nnx.iter_modules(copy))
    subcells = [(subcell, layers) for subcell, layers in candidates if layers]
    with propagate_state_updates(copy, cell.cell):
        for index, (subcell, layers) in enumerate(subcells):
            for name, layer in layers.items():
                setattr(subcell, name, _LayerWithInputDropout(layer, make_drop(index)))
            width = max(layer.in_features for layer in layers.values())
            is_lstm = sum(layer.out_features for layer in layers.values()) == 4 * width
            features += width * (1 + is_lstm)  # An LSTM's c enters no layer.
        result = copy(carry, inputs, **kwargs)
        for subcell, layers in subcells:
            for name, layer in layers.items():
                setattr(subcell, name, layer)
    batch_size = max((math.prod(np.shape(x)[:-1]) for x in get_floating_leaves(carry)), default=0)
    return result, features * batch_size


def _get_recurrent_layers(module: nnx.Module) -> dict[str, nnx.Linear]:
    named = ((name, vars(module).get(name)) for name in RECURRENT_LAYERS)
    return {name: layer for name, layer in named if isinstance(layer, nnx.Linear)}


_ADAPTER = CellAdapter(
    package="jaxdrop.nnx",
    lstms=(nnx.LSTMCell, nnx.OptimizedLSTMCell),
    get_salt=_get_stream_id,
    get_current_rate=get_current_rate,
    call_with_state_dropout=_call_with_state_dropout,
    call_copy=lambda cell, carry, inputs, kwargs: nnx.clone(cell.cell)(carry, inputs, **kwargs),
)
