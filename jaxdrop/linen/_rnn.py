"""linen's RNN, extended to pass a key and the time index to its cell."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
from flax import linen as nn
from flax.core.scope import CollectionFilter
from jax import Array

from jaxdrop._flax.cell import needs_key, select_cell_kwargs
from jaxdrop._flax.rnn import add_time, call_cell, call_rnn
from jaxdrop.linen._cell import DropoutCell
from jaxdrop.linen._intercept import override_attributes
from jaxdrop.linen._layer import iter_modules
from jaxdrop.linen._step import STEP_COLLECTION

# Without linen's wrapper, so that interceptors and `capture_intermediates` see only one call.
_FLAX_CALL = inspect.unwrap(nn.RNN.__call__)


class RNN(nn.RNN):
    """Flax's `RNN`, which also passes `key` and `time` to a cell that accepts them.

    Each call draws one key, from the stream that the `DropoutCell` names, or else from "dropout".
    The attributes, variables and carry are those of Flax's `RNN`, except that `variable_broadcast`
    includes the step collection by default.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> from flax import linen as nn
    >>> cell = jaxdrop.linen.DropoutCell(nn.GRUCell(8), state_rate=0.2, deterministic=False)
    >>> rnn, x = jaxdrop.linen.RNN(cell, return_carry=True), jnp.ones((2, 5, 3))
    >>> (carry, outputs), _ = rnn.init_with_output(jax.random.key(0), x)
    >>> carry.shape, outputs.shape
    ((2, 8), (2, 5, 8))
    """

    variable_broadcast: CollectionFilter = ("params", STEP_COLLECTION)

    @functools.wraps(_FLAX_CALL, assigned=())  # Wrappers read the signature.
    def __call__(self, inputs: Array, **kwargs: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Returns what Flax's `RNN` does, and takes the same keyword arguments."""
        key = self._draw_key()
        # The adapter shares the cell's scope, so it adds nothing to the variables' paths.
        adapter = _KeyedCell(self.cell, lambda: key, parent=self.cell.scope)  # pyright: ignore[reportArgumentType]
        with override_attributes(self, cell=adapter):
            return call_rnn(_FLAX_CALL, self, inputs, kwargs)

    @nn.nowrap
    def _draw_key(self) -> Array | None:
        for module in iter_modules(self.cell):
            if isinstance(module, DropoutCell) and needs_key(module):
                return self.make_rng(module.rng_collection)
        # The cell may still create a `DropoutCell` in `setup` or in its call.
        has_stream = self.has_rng("dropout") or self.has_rng("params")  # Flax's fallback.
        return self.make_rng("dropout") if has_stream else None


class _KeyedCell(nn.RNNCellBase):
    """The adapter between Flax's `cell(carry, x)` and a cell that takes `key` and `time`."""

    cell: nn.RNNCellBase
    get_key: Callable[[], Array | None]

    @property
    def num_feature_axes(self) -> int:
        return self.cell.num_feature_axes

    @nn.nowrap
    def initialize_carry(self, rng: Array, input_shape: tuple[int, ...]) -> Any:
        return add_time(self.cell.initialize_carry(rng, input_shape))

    @nn.nowrap
    def __call__(self, timed_carry: Any, inputs: Array) -> tuple[Any, Any]:
        key = self.get_key()
        # `nn.jit` reuses one trace for equal modules at different paths, so sibling cells would
        # share their salt and masks. The RNN's scan compiles the time step in any case.
        was_disabled = jax.config.jax_disable_jit  # pyright: ignore[reportAttributeAccessIssue]
        with jax.disable_jit(was_disabled or (key is not None and _may_forward_key(self.cell))):
            return call_cell(self.cell, key, timed_carry, inputs)


def _may_forward_key(cell: nn.RNNCellBase) -> bool:
    """Returns whether a cell, without the `DropoutCell`s around it, accepts `key`."""
    if isinstance(cell, DropoutCell):
        return _may_forward_key(cell.cell)
    return bool(select_cell_kwargs(cell, key=None))
