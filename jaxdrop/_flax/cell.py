"""One time step of a recurrent cell with dropout, for linen and nnx alike.

The cell is a pure function of `key` and `time`. The input and state masks depend on the key alone,
so they are constant over a sequence. The zoneout masks also depend on the time index.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxdrop._core.arguments import check_key, check_static_flag, describe_value
from jaxdrop._core.learned_rate import clamp_learned_rate
from jaxdrop._core.rate import Rate, check_scalar, is_zero, resolve_rate
from jaxdrop._core.schedule import is_schedule
from jaxdrop._flax.aliases import find_state_indices
from jaxdrop._variants.dropout import dropout
from jaxdrop._variants.zoneout import zoneout

NAME = "DropoutCell"
RATE_NAMES = ("input_rate", "state_rate", "zoneout_rate")

# The names that Flax's cells give the dense layers that take the state.
RECURRENT_LAYERS = ("dense_h", "h", "hf", "hg", "hi", "hn", "ho", "hr", "hz")

# The substreams of a cell's seed. Leaf i of the state uses _ZONEOUT_STREAM + i.
_INPUT_STREAM, _STATE_STREAM, _ZONEOUT_STREAM = range(3)

DropFunction = Callable[[Array], Array]


class CellAdapter(NamedTuple):
    """What differs between linen and nnx. Each function takes the `DropoutCell` first."""

    package: str
    lstms: tuple[type, ...]  # The classes whose (c, h) passes h to the recurrent layers alone.
    # Returns uint32 words that differ between the cells of a model, which may all get one key.
    get_salt: Callable[[Any], ArrayLike]
    get_current_rate: Callable[[Any, Rate], Rate]
    # (cell, carry, inputs, kwargs, make_drop). Calls the wrapped cell with `make_drop(i)` on the
    # input of its i-th subcell's recurrent layers. Also returns the size of those subcells' state.
    call_with_state_dropout: Callable[..., tuple[Any, int]]
    call_copy: Callable[..., Any]  # (cell, carry, inputs, kwargs). Leaves all variables unchanged.


def get_rates(cell: Any) -> list[Rate]:
    """Returns the input, state and zoneout rates of a `DropoutCell`."""
    return [getattr(cell, name) for name in RATE_NAMES]


def needs_key(cell: Any) -> bool:
    """Returns whether a `DropoutCell` is in training and has a rate that may be above 0."""
    is_training = not check_static_flag(NAME, cell.deterministic, "deterministic")
    return is_training and not all(map(_is_disabled, get_rates(cell)))


def select_cell_kwargs(cell: Any, **kwargs: Any) -> dict[str, Any]:
    """Returns those of `key` and `time` that a cell's signature accepts. Flax's accept neither."""
    parameters = inspect.signature(cell.__call__).parameters
    accepts_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in kwargs.items() if accepts_any or name in parameters}


def run_time_step(
    adapter: CellAdapter, cell: Any, carry: Any, inputs: Any, key: Any, time: Any
) -> tuple[Any, Any]:
    """Returns the new carry and the output of a `DropoutCell`."""
    kwargs = select_cell_kwargs(cell.cell, key=key, time=time)
    seed = None
    if needs_key(cell):
        _check_key_and_time(adapter, cell, key, time)
        seed = _make_seed(key, adapter.get_salt(cell))

    if seed is not None and not _is_disabled(cell.input_rate):
        rate = adapter.get_current_rate(cell, cell.input_rate)
        inputs = _apply_dropout(_derive_key(seed, _INPUT_STREAM), rate, inputs)

    if seed is not None and not _is_disabled(cell.state_rate):
        new_carry, output = _call_with_state_dropout(adapter, cell, carry, inputs, kwargs, seed)
    else:
        new_carry, output = cell.cell(carry, inputs, **kwargs)

    if _is_disabled(cell.zoneout_rate):
        return new_carry, output
    (leaves, tree), (outputs, output_tree) = jax.tree.flatten(new_carry), jax.tree.flatten(output)
    rate = adapter.get_current_rate(cell, cell.zoneout_rate)
    zoned = _apply_zoneout(seed, time, rate, leaves, jax.tree.leaves(carry))
    # An output that is a leaf of the carry, such as an LSTM's h, gets that leaf's zoneout.
    call_copy = functools.partial(adapter.call_copy, cell, carry, inputs, kwargs)
    indices = find_state_indices(leaves, outputs, call_copy)
    outputs = [x if i is None else zoned[i] for x, i in zip(outputs, indices, strict=True)]
    return tree.unflatten(zoned), output_tree.unflatten(outputs)


def _check_key_and_time(adapter: CellAdapter, cell: Any, key: Any, time: Any) -> None:
    needs_time = not _is_disabled(cell.zoneout_rate)
    if key is None or (needs_time and time is None):
        raise TypeError(
            f"{NAME}: {'key' if key is None else 'time'} is None, but the cell is in training. "
            f"Use {adapter.package}.RNN in place of Flax's RNN, or call "
            "cell(carry, x, key=key, time=t) in your own loop. A cell that contains a "
            f"{NAME} must accept key and time, and pass them on."
        )
    check_key(NAME, key)
    if needs_time and not jnp.issubdtype(
        jnp.result_type(check_scalar(NAME, "time", time)), jnp.integer
    ):
        raise TypeError(
            f"{NAME}: time must be an integer, got {describe_value(time)}. "
            "Pass the time step's index."
        )


@jax.jit
def _make_seed(key: Array, salt: Array) -> Array:
    """Returns four uint32 words. They need no mixing here, since `dropout` hashes its key."""
    if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        # This draws nothing, but shows the draw to `sampler`. Every time step reuses the key on
        # purpose, which `clone` declares to jax_debug_key_reuse.
        jax.random.bits(jax.random.clone(key), (0,))
        key = jax.random.key_data(key)
    return jnp.pad(key, (0, 4 - len(key))) ^ jnp.pad(salt, (0, 4 - len(salt)))


@jax.jit
def _derive_key(seed: Array, stream: int | Array, index: int | Array = 0) -> Array:
    """Returns the key of one mask, which differs for each `stream` and `index`."""
    words = [jnp.asarray(word).astype(np.uint32) for word in (0, 0, stream, index)]
    return seed ^ jnp.stack(words)


def _apply_dropout(key: Array, rate: Rate, x: Array) -> Array:
    return dropout(key, x, rate).output


def _apply_zoneout(
    seed: Array | None, time: Any, rate: Rate, new_leaves: list[Any], old_leaves: list[Any]
) -> list[Any]:
    """Applies zoneout to each floating leaf of the carry. A `seed` of None means evaluation."""
    results = []
    for index, (new, old) in enumerate(zip(new_leaves, old_leaves, strict=True)):
        if _is_floating(new):
            key = None if seed is None else _derive_key(seed, _ZONEOUT_STREAM + index, time)
            new = zoneout(key, new, old, rate, deterministic=seed is None).output
        results.append(new)
    return results


def _call_with_state_dropout(
    adapter: CellAdapter, cell: Any, carry: Any, inputs: Any, kwargs: dict[str, Any], seed: Array
) -> Any:
    """Drops the state only where it enters a layer. In the carry, rescaling would compound."""
    rate = adapter.get_current_rate(cell, cell.state_rate)

    def make_drop(subcell_index: int) -> DropFunction:
        return Partial(_apply_dropout, _derive_key(seed, _STATE_STREAM, subcell_index), rate)

    if type(cell.cell) in adapter.lstms:
        c, h = carry
        return cell.cell((c, make_drop(0)(h)), inputs)
    result, covered_size = adapter.call_with_state_dropout(cell, carry, inputs, kwargs, make_drop)
    size = sum(np.size(x) for x in get_floating_leaves(carry))
    if covered_size < size:
        raise ValueError(
            f"{NAME}: state_rate reaches {covered_size} of the {size} elements in the state of "
            f"{type(cell.cell).__name__}. Build that cell from Flax's own, or give its recurrent "
            f"dense layers names from {RECURRENT_LAYERS}; or wrap each part in its own {NAME}."
        )
    return result


def get_floating_leaves(carry: Any) -> list[Any]:
    """Returns the leaves of a carry that hold activations, and not counters or keys."""
    return list(filter(_is_floating, jax.tree.leaves(carry)))


def _is_floating(leaf: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)


def _is_disabled(rate: Rate) -> bool:
    return not is_schedule(rate) and is_zero(resolve_rate(NAME, clamp_learned_rate(rate), None))
