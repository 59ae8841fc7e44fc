"""Finds which of a cell's outputs are parts of its new state."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.extend.core import Literal

# The primitives that only call a function, with the operands as its arguments.
_CALLS = ("jit", "checkpoint", "remat2", "closed_call", "custom_jvp_call", "custom_vjp_call")


def find_state_indices(
    state: Sequence[Array], outputs: Sequence[Any], pure_step: Callable[[], Any]
) -> list[int | None]:
    """Returns, for each output, the index of the leaf of `state` that is the same value.

    `jit` and `remat` return one value as two objects. So if identity is inconclusive, this traces
    `pure_step`, which returns `(state, outputs)` again.
    """
    indices = _find_indices([id(leaf) for leaf in state], [id(output) for output in outputs])
    unmatched_outputs = (
        output for output, index in zip(outputs, indices, strict=True) if index is None
    )
    if not any(_may_be_equal(output, leaf) for output in unmatched_outputs for leaf in state):
        return indices
    jaxpr = jax.make_jaxpr(pure_step)().jaxpr
    value_ids = _get_value_ids(jaxpr, [])
    return _find_indices(value_ids[: len(state)], value_ids[len(state) :])


def _find_indices(state: list[Any], outputs: list[Any]) -> list[int | None]:
    return [state.index(output) if output in state else None for output in outputs]


def _may_be_equal(a: Any, b: Any) -> bool:
    if np.shape(a) != np.shape(b):
        return False
    return isinstance(a, Tracer) or isinstance(b, Tracer) or np.array_equal(a, b, equal_nan=True)


def _get_value_ids(jaxpr: Any, inputs: list[Hashable]) -> list[Hashable]:
    """Returns a token for each result, which is the same for results that are one value."""
    variable_ids: dict[Any, Hashable] = dict(zip(jaxpr.invars, inputs, strict=False))

    def get_value_id(variable: Any) -> Hashable:
        return (
            object()
            if isinstance(variable, Literal)
            else variable_ids.setdefault(variable, object())
        )

    for equation in jaxpr.eqns:
        if equation.primitive.name in _CALLS:
            inner_jaxpr = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
            results = _get_value_ids(
                getattr(inner_jaxpr, "jaxpr", inner_jaxpr), list(map(get_value_id, equation.invars))
            )
            variable_ids.update(zip(equation.outvars, results, strict=True))
    return list(map(get_value_id, jaxpr.outvars))
