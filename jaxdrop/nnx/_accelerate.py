"""`accelerate` for functions that change nnx state."""

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from jaxdrop._accelerate import api
from jaxdrop._accelerate.api import Arguments, Result
from jaxdrop._accelerate.trees import take
from jaxdrop.nnx._graph import is_node

_TAG = "jaxdrop.nnx.accelerate"


@dataclasses.dataclass
class _NodePlaceholder:
    """Replaces a module or variable in a tree, and holds its index in the list of nodes."""

    index: int


def accelerate(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Returns `fn` with its dropout and attention done by jaxdrop, as `jaxdrop.accelerate` does.

    As under `nnx.jit`, what `fn` changes in the modules and `Rngs` that it is given is changed in
    the caller's too: the counts of random streams, running statistics, caches and new variables.

    Args:
        fn: A function that takes its modules as arguments, or a module, or a method of one.

    Returns:
        A function with the same arguments and results. Pass it to `jaxdrop.acceleration_report`
        to see what it replaces.

    >>> import jax.numpy as jnp, jaxdrop
    >>> from flax import nnx
    >>> layer, x = nnx.Dropout(0.5, rngs=nnx.Rngs(0)), jnp.ones(100)
    >>> fast = jaxdrop.nnx.accelerate(lambda layer, x: layer(x))
    >>> bool((fast(layer, x) != fast(layer, x)).any())
    True
    >>> list(jaxdrop.acceleration_report(fast, layer, x).replaced.values())
    ['mask']
    """
    api.check_function("accelerate", fn)
    function, bound_args, bound_kwargs = _unbind_function(fn)

    def split_arguments(args: Any, kwargs: Any) -> tuple[list[Any], Any, Callable[..., Any]]:
        """Returns the nodes, the rest of the caller's arguments, and a call on both."""
        nodes, (bound, arguments) = _extract_nodes(((bound_args, bound_kwargs), (args, kwargs)))

        def call(nodes: list[Any], arguments: Any) -> tuple[list[Any], Any]:
            (first, keywords), (args, kwargs) = _insert_nodes((bound, arguments), nodes)
            return _extract_nodes(function(*first, *args, **keywords | kwargs), in_objects=True)

        return nodes, arguments, call

    def accelerated(*args: Any, **kwargs: Any) -> Any:
        nodes, arguments, call = split_arguments(args, kwargs)
        with nnx.update_context(_TAG):
            with nnx.split_context(_TAG) as context:
                # `split` and `merge` would copy a variable's ref, and so lose its updates.
                before = context.flatten(nodes, with_paths=False)
            structure, after, result = _call_on_state(call, before, arguments)
            with nnx.merge_context(_TAG, False) as context:
                return _insert_nodes(
                    result, context.unflatten(structure(), after)[1], in_objects=True
                )

    def call_on_copies(*args: Any, **kwargs: Any) -> Any:
        nodes, arguments, call = split_arguments(args, kwargs)
        nodes = nnx.clone(nodes)
        returned, result = call(nodes, arguments)
        return nnx.state((nodes, returned)), result

    return api.standing_for(fn, call_on_copies, accelerated)


@api.accelerate
def _call_on_state(call: Callable[..., Any], before: Any, arguments: Any) -> Any:
    structure, values = before
    values = jax.tree.map(lambda x: x, values)  # A variable's value may be a list or dictionary.
    with nnx.merge_context(_TAG, True) as context:
        nodes: Any = context.unflatten(structure, values)
    returned, result = call(nodes, arguments)
    _check_in_current_trace((nodes, returned))
    with nnx.split_context(_TAG) as context:
        structure, after = context.flatten((nodes, returned), with_paths=False)
    # Inside a function, the structure is excluded from the search for arrays.
    return lambda: structure, after, result


def _extract_nodes(tree: Any, in_objects: bool = False) -> tuple[list[Any], Any]:
    """Returns a tree's modules and variables, and the tree with placeholders for them.

    Only the nodes go through nnx, which would sort the tree's dictionaries and copy its lists.
    """
    nodes, rebuild = take(tree, _is_in_current_trace if in_objects else is_node, in_objects)
    return nodes, rebuild(map(_NodePlaceholder, range(len(nodes))))


def _is_in_current_trace(value: Any) -> bool:
    """Returns whether a node belongs to the trace in progress. Others are returned unchanged."""
    if isinstance(value, nnx.Variable):
        return value._trace_state.is_valid()
    return isinstance(value, nnx.Pytree) and value._pytree__state.trace_state.is_valid()


def _check_in_current_trace(nodes: Any) -> None:
    """Raises if these hold a node from outside, of which the caller would get a copy."""
    for _, node in nnx.iter_graph(nodes):
        if is_node(node) and not _is_in_current_trace(node):
            raise ValueError(
                f"accelerate: fn puts a {type(node).__name__} that it closes over into another "
                "module, which would then hold a copy of it. Pass it to fn as an argument."
            )


def _insert_nodes(tree: Any, nodes: list[Any], in_objects: bool = False) -> Any:
    placeholders, rebuild = take(tree, lambda x: isinstance(x, _NodePlaceholder), in_objects)
    return rebuild(nodes[placeholder.index] for placeholder in placeholders)


def _unbind_function(fn: Any) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """Returns a plain function, and the first arguments and the keywords that make it `fn`."""
    if isinstance(fn, nnx.Module):
        return type(fn).__call__, (fn,), {}  # pyright: ignore[reportAttributeAccessIssue]
    if isinstance(fn, types.MethodType) and isinstance(fn.__self__, nnx.Module):
        return fn.__func__, (fn.__self__,), {}
    if isinstance(fn, functools.partial):
        function, bound_args, bound_kwargs = _unbind_function(fn.func)
        return function, (*bound_args, *fn.args), bound_kwargs | fn.keywords
    return fn, (), {}
