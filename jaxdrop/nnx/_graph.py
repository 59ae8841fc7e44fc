"""Traverses and copies nnx graphs, and finds the stored methods that Flax cannot copy."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import jax
from flax import nnx

from jaxdrop._flax.tracing import format_path

Module = TypeVar("Module", bound=nnx.Module)
Path = tuple[Any, ...]


def is_node(value: Any) -> bool:
    """Returns whether a value is a module, a stream or a variable."""
    return isinstance(value, nnx.Pytree | nnx.Variable)


def list_nodes(tree: Any) -> list[tuple[Path, Any]]:
    """Returns each module, stream and variable once, with its path."""
    return [(path, node) for path, node in nnx.iter_graph(tree) if is_node(node)]


def get_leaves(module: nnx.Module | list[Any]) -> dict[Path, Any]:
    """Returns the variables and arrays in a module, or in a list of them, by path."""
    return dict(nnx.flatten(module, graph=True)[1])


def copy_module(name: str, module: Module, replaced: Mapping[Path, Any] | None = None) -> Module:
    """Returns new modules on the same variables, except for those that are replaced."""
    check_no_stored_method(name, module)
    structure, leaves = nnx.flatten(module, graph=True)
    return nnx.unflatten(structure, [(replaced or {}).get(path, leaf) for path, leaf in leaves])


@contextlib.contextmanager
def propagate_state_updates(copy: nnx.Module, original: nnx.Module) -> Iterator[None]:
    """Gives `original` the state that `copy` gains or rebinds in the block, such as sown values.

    Updates to the variables that the two share need no propagation.
    """
    before = get_leaves(copy)
    yield
    changed = {
        path: leaf for path, leaf in get_leaves(copy).items() if before.get(path) is not leaf
    }
    if changed:
        nnx.update(original, nnx.from_flat_state(changed))


def find_stored_method(model: Any) -> str | None:
    """Returns the path of an attribute that is a function bound to one of the model's nodes.

    Flax treats a function as a constant, so in a copy it would still call the original node.
    """
    nodes = list_nodes(model)
    node_ids = {id(node) for _, node in nodes}
    for path, node in nodes:
        for attribute, value in vars(node).items() if isinstance(node, nnx.Module) else ():
            if not is_node(value) and any(id(x) in node_ids for x in _get_bound_nodes(value)):
                return format_path((*path, attribute))
    return None


def check_no_stored_method(name: str, model: Any) -> None:
    """Raises if a copy of `model` would call the original through a stored method."""
    if (path := find_stored_method(model)) is not None:
        raise TypeError(
            f"{name}: the attribute {path} is a function bound to one of the model's modules, so a "
            "copy of the model would still call the original. Store the module itself, or call "
            "the method directly."
        )


def check_layer(name: str, layer: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the layer of a wrapper, unless it is a function that is bound to a module."""
    for node in _get_bound_nodes(layer):
        raise TypeError(
            f"{name}: layer is a function that holds a {type(node).__name__}. "
            "nnx's transforms cannot see into a function, so the weights there would never "
            "train. Pass a module, such as nnx.Sequential(norm, mlp), or give the function "
            "its modules as arguments of the call."
        )
    return layer


def _get_bound_nodes(tree: Any) -> Iterator[Any]:
    """Yields the nodes that the methods and partials in a tree are bound to, also if decorated."""
    for function in jax.tree.leaves(tree, is_node):
        if is_node(function) or not callable(function):
            continue
        if isinstance(function, types.MethodType):
            bound = [function.__self__]
        elif isinstance(function, functools.partial):
            bound = [function.func, function.args, function.keywords]
        else:
            bound = [getattr(function, "__wrapped__", None)]
        yield from filter(is_node, jax.tree.leaves(bound, is_node))
        yield from _get_bound_nodes(bound)
