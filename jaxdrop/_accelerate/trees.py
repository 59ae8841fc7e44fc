"""Finds the arrays in arguments and results, which may be any Python values."""

import collections
import functools
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from jaxdrop._accelerate.objects import Place, children_of, filled, twin
from jaxdrop._core.jax_compat import is_from_current_trace

Rebuild = Callable[[Iterator[Any]], Any]
_Assemble = Callable[[list[Any]], Any]  # Returns a value with some of its children replaced.
_Prepare = Callable[[list[int]], _Assemble]  # It is told which children those will be.

_CLOSED = (type, types.ModuleType, types.FunctionType, jax.Array, jax.Ref, Tracer)
_KERAS = "keras.src.backend.common.masking"


def take(
    tree: Any, is_wanted: Callable[[Any], bool], in_objects: bool = False
) -> tuple[list[Any], Rebuild]:
    """Returns what is wanted in a tree, and a function that rebuilds the tree with other values.

    Unlike JAX, it sorts no dictionary, copies only what holds something wanted, and keeps what is
    shared. With `in_objects`, it also searches the attributes of an object that is no pytree, and
    the function holds nothing that was wanted, so that no tracer seems to leak through it.
    """
    search = _Search(is_wanted, in_objects, [], {})
    return search.found, search.through(tree) or (lambda others: tree)


class _Search(NamedTuple):
    is_wanted: Callable[[Any], bool]
    in_objects: bool
    found: list[Any]
    seen: dict[int, tuple[Any, Rebuild | None]]  # An id is unique only while its object lives.

    def through(self, value: Any) -> Rebuild | None:
        """Returns how to rebuild a value, or None if it holds nothing that is wanted."""
        if id(value) in self.seen:
            return self.seen[id(value)][1]
        self.seen[id(value)] = value, None
        if self.is_wanted(value):
            self.found.append(value)
            self.seen[id(value)] = value, functools.cache(next)
        else:
            children, prepare = _opened(value, self.in_objects)
            parts = {i: part for i, part in enumerate(map(self.through, children)) if part}
            if parts:
                self.seen[id(value)] = value, _builder(prepare(list(parts)), list(parts.values()))
        return self.seen[id(value)][1]


def _builder(assemble: _Assemble, parts: list[Rebuild]) -> Rebuild:
    # A value that is held in several places is built once.
    return functools.cache(lambda others: assemble([rebuild(others) for rebuild in parts]))


def _opened(value: Any, in_objects: bool) -> tuple[list[Any], _Prepare]:
    would_be_sorted = type(value) in (dict, collections.defaultdict)
    if not would_be_sorted:
        children, structure = jax.tree.flatten(value, lambda x: x is not value)
        if not (len(children) == 1 and children[0] is value):
            return children, functools.partial(_of_pytree, structure.unflatten, children)
    if type(value) is types.MappingProxyType:
        return [dict(value)], lambda chosen: lambda new: types.MappingProxyType(*new)
    places = {} if isinstance(value, _CLOSED) else children_of(value, in_objects)
    return list(places.values()), functools.partial(_of_object, value, list(places), in_objects)


def _of_pytree(unflatten: _Assemble, children: list[Any], chosen: list[int]) -> _Assemble:
    rest = dict(enumerate(children)) | dict.fromkeys(chosen)
    return lambda new: unflatten(list((rest | dict(zip(chosen, new, strict=True))).values()))


def _of_object(value: Any, places: list[Place], lets_go: bool, chosen: list[int]) -> _Assemble:
    places = [places[i] for i in chosen]
    if not lets_go:
        return lambda new: filled(twin(value), zip(places, new, strict=True))
    emptied = filled(twin(value), dict.fromkeys(places).items())
    return lambda new: filled(emptied, zip(places, new, strict=True))


def without_numpy(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, list[Any]]:
    """Returns `(args, kwargs)` with NumPy's arrays made JAX's, and all the arrays in them.

    As under `jax.jit`, they can then be indexed by traced values.
    """

    def is_numpy(x: Any) -> bool:
        return isinstance(x, np.ndarray) and x.dtype.kind in "biufcV" and not x.dtype.names

    found, rebuild = take((args, kwargs), is_numpy)
    arguments = rebuild(map(jnp.asarray, found))
    return arguments, take(arguments, lambda x: isinstance(x, jax.Array))[0]


def take_arrays(result: Any) -> tuple[list[Any], Rebuild]:
    """Returns this trace's arrays in a result, and a function that rebuilds it with others."""

    def is_wanted(x: Any) -> bool:
        return isinstance(x, Tracer) and (is_from_current_trace(x) or _keras_mask(x) is not None)

    found, rebuild = take(result, is_wanted, in_objects=True)
    parts = list(map(_with_keras_mask, found))
    builders = [each for _, each in parts]
    tracers = [tracer for some, _ in parts for tracer in some]
    return tracers, lambda arrays: rebuild(iter([each(arrays) for each in builders]))


def _keras_mask(array: Tracer) -> Any:
    return sys.modules[_KERAS].get_keras_mask(array) if _KERAS in sys.modules else None


def _with_keras_mask(array: Tracer) -> tuple[list[Any], Rebuild]:
    """Keras files a sequence's mask under its array's identity, and losses and metrics read it."""
    if (mask := _keras_mask(array)) is None:
        return [array], next
    tracers, rebuild_mask = take_arrays(mask)

    def rebuild(arrays: Iterator[Any]) -> Any:
        result = next(arrays)
        sys.modules[_KERAS].set_keras_mask(result, rebuild_mask(arrays))
        return result

    return [array, *tracers], rebuild
