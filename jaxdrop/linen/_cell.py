"""A linen recurrent cell with dropout."""

import inspect
import zlib
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any

import jax
import numpy as np
from flax import linen as nn
from jax import Array
from jax.typing import ArrayLike

from jaxdrop._core.rate import Rate
from jaxdrop._flax.cell import (
    RECURRENT_LAYERS,
    CellAdapter,
    DropFunction,
    get_rates,
    run_time_step,
)
from jaxdrop._flax.tracing import format_path
from jaxdrop.linen._layer import Stochastic
from jaxdrop.linen._step import declare_step, get_current_rate


class DropoutCell(Stochastic, nn.RNNCellBase):
    """Adds dropout to a cell, for `jaxdrop.linen.RNN`. Its carry is the wrapped cell's own.

    Gal and Ghahramani, "A Theoretically Grounded Application of Dropout in Recurrent Neural
    Networks", 2016.

    Attributes:
        cell: Any recurrent cell.
        input_rate: Dropout on the input, with one mask for all time steps.
        state_rate: Dropout on what the recurrent layers see of the state, likewise.
        zoneout_rate: `jaxdrop.zoneout` on the whole state, with a new mask at each time step.
        deterministic: True to evaluate. An RNN passes no flag on, so give it here.
        rng_collection: The stream that the RNN draws its key from.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> from flax import linen as nn
    >>> cell = jaxdrop.linen.DropoutCell(nn.GRUCell(8), input_rate=0.2, deterministic=False)
    >>> rnn = jaxdrop.linen.RNN(cell)
    >>> outputs, _ = rnn.init_with_output(jax.random.key(0), jnp.ones((2, 5, 3)))
    >>> outputs.shape
    (2, 5, 8)
    """

    cell: nn.RNNCellBase
    _: KW_ONLY
    input_rate: Rate = 0.0
    state_rate: Rate = 0.0
    zoneout_rate: Rate = 0.0

    @property
    def num_feature_axes(self) -> int:
        return self.cell.num_feature_axes

    def initialize_carry(self, rng: Array, input_shape: tuple[int, ...]) -> Any:
        """Returns the wrapped cell's initial carry."""
        return self.cell.initialize_carry(rng, input_shape)

    def __call__(
        self, carry: Any, inputs: Array, key: Array | None = None, time: ArrayLike | None = None
    ) -> tuple[Any, Any]:
        """Returns the new carry and the output of one time step.

        Args:
            carry, inputs: As for the wrapped cell.
            key: The key of the whole sequence, which training needs. A new key gives new masks.
            time: The index of this time step, which zoneout needs in training.
        """
        declare_step(self, *get_rates(self))
        return run_time_step(_ADAPTER, self, carry, inputs, key, time)


_LSTMS = (nn.LSTMCell, nn.OptimizedLSTMCell, nn.ConvLSTMCell)
_LSTM_CALLS = tuple(inspect.unwrap(lstm.__call__) for lstm in _LSTMS)
_FLAX_CELLS = (*_LSTMS, nn.GRUCell, nn.MGUCell, nn.SimpleCell)


def _hash_path(cell: DropoutCell) -> np.ndarray:
    return np.array([zlib.crc32(format_path(cell.path).encode())], np.uint32)


def _call_with_state_dropout(
    cell: DropoutCell,
    carry: Any,
    inputs: Array,
    kwargs: Any,
    make_drop: Callable[[int], DropFunction],
) -> tuple[Any, int]:
    sizes: dict[tuple[str, ...], int] = {}  # The state size of each subcell, by path.
    active_layers: list[nn.Module] = []  # The layer or LSTM whose input is already dropped.

    def drop_state(subcell_path: tuple[str, ...], h: Array, is_lstm: bool) -> Array:
        sizes[subcell_path] = max(sizes.get(subcell_path, 0), h.size * (1 + is_lstm))
        with jax.disable_jit(was_disabled):
            return make_drop(list(sizes).index(subcell_path))(h)

    def intercept(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        if active_layers or context.method_name != "__call__" or not args:
            return call(*args, **kwargs)
        if isinstance(layer, nn.Dense) and layer.name in RECURRENT_LAYERS:
            is_lstm = layer.name == "ho" or layer.features == 4 * args[0].shape[-1]
            first_argument = drop_state(layer.path[:-1], args[0], is_lstm)
        elif inspect.unwrap(context.orig_method.func) in _LSTM_CALLS:
            first_argument = args[0][0], drop_state(layer.path, args[0][1], True)
        else:
            return call(*args, **kwargs)
        active_layers.append(layer)
        try:
            return call(first_argument, *args[1:], **kwargs)
        finally:
            active_layers.pop()

    # The cached trace of a cell under `nn.jit` would not be intercepted, or would keep this mask.
    was_disabled = jax.config.jax_disable_jit  # pyright: ignore[reportAttributeAccessIssue]
    may_be_jitted = type(cell.cell) not in _FLAX_CELLS
    with nn.intercept_methods(intercept), jax.disable_jit(was_disabled or may_be_jitted):
        return cell.cell(carry, inputs, **kwargs), sum(sizes.values())


def _call_copy(cell: DropoutCell, carry: Any, inputs: Array, kwargs: Any) -> Any:
    unbound, variables = cell.cell.unbind()
    rngs = jax.random.key(0)  # The call is only traced, so the value is never used.
    return unbound.apply(variables, carry, inputs, rngs=rngs, mutable=True, **kwargs)[0]


_ADAPTER = CellAdapter(
    package="jaxdrop.linen",
    lstms=_LSTMS,
    get_salt=_hash_path,
    get_current_rate=get_current_rate,
    call_with_state_dropout=_call_with_state_dropout,
    call_copy=_call_copy,
)
