"""The vmap rule, and the handling of the leading axes that it adds to a pass's arrays."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxdrop._attention.problem import (
    Backend,
    Operands,
    Pass,
    Settings,
    Target,
    get_result_types,
    select_differentiated,
)


def add_vmap_rule(pass_fn: Pass) -> Pass:
    """Returns `pass_fn` with a vmap rule that gives every array one more leading axis."""

    def run_pass(settings: Settings, *arrays: Any) -> Any:
        function = custom_vmap(functools.partial(pass_fn, settings))

        @function.def_vmap
        def _(size: int, is_mapped: Any, *arrays: Any) -> Any:
            operands, *rest = jax.tree.map(
                lambda x, m: x if m else x[None], list(arrays), is_mapped
            )
            # An unmapped operand stays broadcast, unless it needs a gradient for each index.
            inputs: Operands = select_differentiated(settings, operands)
            inputs, rest = jax.tree.map(
                lambda x: jnp.broadcast_to(x, (size, *x.shape[1:])), (inputs, rest)
            )
            changes = {name: x for name, x in vars(inputs).items() if x is not None}
            results = run_pass(settings, dataclasses.replace(operands, **changes), *rest)
            return results, jax.tree.map(lambda _: True, results)

        return function(*arrays)

    return run_pass


def run_backend(backend: Backend, target: Target, settings: Settings, *arrays: Any) -> Any:
    """Runs a back end's forward or backward pass, on arrays that may have mapped axes."""
    q = arrays[0].q
    function, mapped_shape = backend.backward if arrays[1:] else backend.forward, q.shape[:-4]
    if not mapped_shape:
        return function(target, settings, *arrays)
    if 0 in mapped_shape:
        return jax.tree.map(
            lambda x: jnp.zeros(x.shape, x.dtype), get_result_types(settings, *arrays)
        )
    if target.device_count > 1:  # Merging axes would move data between the devices.
        axes = jax.tree.map(lambda x: 0 if x.shape[0] == mapped_shape[0] else None, arrays)
        arrays = jax.tree.map(lambda x: x if x.shape[0] == mapped_shape[0] else x[0], arrays)
        return jax.vmap(functools.partial(run_backend, backend, target, settings), axes)(*arrays)

    batch = *mapped_shape, q.shape[-4]

    def merge_batch(x: Array) -> Array:
        is_broadcast = all(size == 1 for size in x.shape[:-3])
        x = x if is_broadcast else jnp.broadcast_to(x, (*batch, *x.shape[-3:]))
        return lax.collapse(x, 0, x.ndim - 3)

    def split_batch(x: Array, aval: Any) -> Array:
        x = x.reshape(*(batch if x.shape[0] != 1 else aval.shape[:-3]), *x.shape[1:])
        return x if x.shape == aval.shape else x.sum(-4, keepdims=True)

    results = function(target, settings, *jax.tree.map(merge_batch, arrays))
    return jax.tree.map(split_batch, results, get_result_types(settings, *arrays))
