"""Traces one call of a model, and records the mode of each dropout layer that it calls."""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.extend.core import Jaxpr

from jaxdrop._flax.cell import RATE_NAMES

# The attributes in which jaxdrop's layers hold their rates.
RATE_ATTRIBUTES = ("rate", "stddev", *RATE_NAMES)


class Call(NamedTuple):
    """The arguments of a call."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def bind(self, method: Callable[..., Any]) -> dict[str, Any]:
        """Returns the arguments by their names in a bound `method`, the positional ones first."""
        parameters = inspect.signature(method).parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        names += [f"args[{i}]" for i in range(len(names), len(self.args))]
        return {**dict(zip(names, self.args, strict=False)), **self.kwargs}


@dataclasses.dataclass
class LayerLog:
    """The paths of the layers whose call in a trace had some property."""

    evaluating: dict[str, str] = dataclasses.field(default_factory=dict)  # To the flag, as text.
    overridden: set[str] = dataclasses.field(default_factory=set)  # Given `rate=` or `step=`.

    def record(self, path: str, layer: Any, arguments: Mapping[str, Any]) -> None:
        """Records one call of a module."""
        flag = get_deterministic(layer, arguments)
        if isinstance(flag, Tracer):
            self.evaluating[path] = "a traced deterministic flag"
        elif flag:
            self.evaluating[path] = "deterministic=True"
        if arguments.get("rate") is not None or arguments.get("step") is not None:
            self.overridden.add(path)


def get_deterministic(layer: Any, arguments: Mapping[str, Any]) -> bool | Tracer | None:
    """Returns a module's `deterministic` flag, or None if it has none or its rates are all 0."""
    attributes, flag = vars(layer), arguments.get("deterministic")
    rates = [attributes[name] for name in (*RATE_ATTRIBUTES, "dropout_rate") if name in attributes]
    if rates and all(isinstance(rate, int | float) and rate == 0 for rate in rates):
        return None
    flag = attributes.get("deterministic") if flag is None else flag
    if isinstance(flag, Tracer):
        return flag
    return bool(flag) if isinstance(flag, int | np.generic | np.ndarray | Array) else None


class Trace(NamedTuple):
    """One abstract run of a model."""

    program: Jaxpr
    layers: LayerLog


def trace_arrays(run: Callable[..., Any], layers: LayerLog, *inputs: Any) -> Trace:
    """Traces a function that returns any tree, and that fills `layers` as it runs."""

    def compute_arrays(*inputs: Any) -> list[Array]:
        return [x for x in jax.tree.leaves(run(*inputs)) if isinstance(x, Array)]

    return Trace(jax.make_jaxpr(compute_arrays)(*inputs).jaxpr, layers)


def format_path(path: tuple[Any, ...]) -> str:
    """Returns a module's path as reports and errors give it."""
    return "/".join(map(str, path)) or "."


def is_under_any_path(path: str, parents: Collection[str]) -> bool:
    """Returns whether a path is one of `parents`, or lies below one."""
    return any(f"{path}/".startswith(f"{parent}/") for parent in parents)
