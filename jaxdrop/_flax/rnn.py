"""Passes `key` and `time` to a cell through Flax's RNNs, which only call `cell(carry, x)`.

For the duration of a call, an adapter replaces the cell. It holds the key, and its carry
is `(carry, time)`. The caller sees only the cell's own carry.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdrop._flax.cell import select_cell_kwargs


def add_time(carry: Any) -> tuple[Any, Array]:
    """Returns the adapter's carry at time 0."""
    # With `seq_lengths`, Flax indexes axis 0 of every leaf by example. A size of 1 broadcasts.
    return carry, jnp.zeros(1, np.int32)


def call_cell(cell: Any, key: Array | None, timed_carry: Any, inputs: Any) -> tuple[Any, Any]:
    """Runs one time step of `cell` on the adapter's carry."""
    carry, time = timed_carry
    carry, output = cell(carry, inputs, **select_cell_kwargs(cell, key=key, time=time[0]))
    return (carry, time + 1), output


def call_rnn(flax_call: Callable[..., Any], rnn: Any, inputs: Array, kwargs: dict[str, Any]) -> Any:
    """Runs Flax's `RNN.__call__` on an `rnn` whose cell is the adapter."""
    if kwargs.get("initial_carry") is not None:
        kwargs = kwargs | {"initial_carry": add_time(kwargs["initial_carry"])}
    result = flax_call(rnn, inputs, **kwargs)
    return_carry = kwargs.get("return_carry")
    if not (rnn.return_carry if return_carry is None else return_carry):
        return result
    (carry, _), outputs = result
    return carry, outputs


def make_missing_attribute_error(package: str, name: str) -> AttributeError:
    """Returns the error for a name that `package` lacks, with the replacement of a removed one."""
    message = f"module {package!r} has no attribute {name!r}"
    if name == "RecurrentCarry":
        message += (
            f". A DropoutCell has the wrapped cell's own carry: use {package}.RNN, or call "
            "cell(carry, x, key=key, time=t)."
        )
    return AttributeError(message)
